"""`Transform` and `Sentence`, and how they read through a `Format`."""

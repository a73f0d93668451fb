"""Small parts that know nothing of corpora."""

"""CSV with an example to a row."""

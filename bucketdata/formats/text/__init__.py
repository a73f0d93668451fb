"""A sentence to a line, in one file or in several that are aligned."""

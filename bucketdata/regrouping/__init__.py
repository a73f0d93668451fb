"""Views whose rows are not sentences: a row for each predicate, or for each document."""

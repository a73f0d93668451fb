"""Rows of a corpus, their ids and their sizes."""

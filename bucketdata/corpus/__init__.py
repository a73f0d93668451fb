"""Corpora, their ids, and `Rows`, which stands for any rows of them."""

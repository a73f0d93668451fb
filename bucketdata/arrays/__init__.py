"""Interned, ragged and padded arrays, and the id columns. Knows arrays only."""

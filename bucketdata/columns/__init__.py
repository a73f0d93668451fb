"""Ragged and interned arrays, and how rows of them are gathered and padded. Knows arrays only."""

"""Cutting a source into blocks, and parsing those into chunks through a `Format`."""

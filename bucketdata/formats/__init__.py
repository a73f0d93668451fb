"""Transforms and sentences, opening and chunking sources, and one module for each format."""

"""Layers of arrays, named by what they depend on, in memory or on disk. Knows nothing of corpora or fields."""

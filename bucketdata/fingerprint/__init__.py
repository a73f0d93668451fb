"""Digests of Python values and of the code that they reach. Knows nothing of corpora or caches."""

"""Serving batches: loaders, prefetching and profiling."""

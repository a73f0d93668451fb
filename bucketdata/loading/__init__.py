"""Batches, loaders, prefetching, device transfer and profiling."""

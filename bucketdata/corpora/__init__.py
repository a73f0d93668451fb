"""Opens a corpus and numericalises it, in memory or through the cache."""

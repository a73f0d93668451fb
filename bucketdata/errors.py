"""The exceptions that bucketdata raises for bad data, bad caches and bad state."""


class BucketDataError(Exception):
    """Base of the library's own errors. Bad arguments raise plain `ValueError` or `TypeError`."""


class FormatError(BucketDataError, ValueError):
    """A corpus cannot be read, or a value cannot be written to it."""


class CacheError(BucketDataError, OSError):
    """A cache cannot be built, opened or trusted."""


class StateError(BucketDataError, ValueError):
    """Saved state does not fit, ranks disagree, or a step that had to come first was left out."""

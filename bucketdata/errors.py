"""The exceptions that bucketdata raises for bad data, bad caches and bad state."""


class BucketDataError(Exception):
    """The base of the library's own errors. Bad arguments raise a plain `ValueError` or `TypeError`."""


class FormatError(BucketDataError, ValueError):
    """Raised when a corpus cannot be read, or a value cannot be written to it."""


class CacheError(BucketDataError, OSError):
    """Raised when a cache cannot be built, opened or trusted."""


class StateError(BucketDataError, ValueError):
    """Raised when saved state does not fit, ranks disagree, or a step that had to come first was left out."""

"""The exceptions that bucketdata raises for bad data, bad caches and bad state."""


class BucketDataError(Exception):
    """The base of the library's own errors. Bad arguments raise a plain `ValueError` or `TypeError`."""


class FormatError(BucketDataError, ValueError):
    """Raised when a corpus cannot be read, or a value cannot be written to it."""


class CacheError(BucketDataError, OSError):
    """Raised when a cache cannot be built, opened or trusted."""


class StateError(BucketDataError, ValueError):
    """Raised when saved state does not fit, ranks disagree, or a step that had to come first was left out."""


class LineError(ValueError):
    """A fault in one `line` of a sentence, counted from 0. Whoever knows the file makes a `FormatError` of it."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line

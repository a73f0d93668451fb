"""Words a remote file system's errors so that they name the URL, and none of its secrets."""

from __future__ import annotations

import asyncio
import traceback
from typing import cast

from bucketdata.files.urls import scrubbed


def explained(error: Exception, name: str, verb: str) -> OSError:
    error = http_failure(error) or error
    status = getattr(error, 'status', None) if type(error).__module__.startswith('aiohttp') else None
    found = f'HTTP status {status}' if status else scrubbed(str(error))
    if _is_from_proxy(error):
        return ConnectionError(
            f'{name} could not be {verb} through the proxy ({found}). Check http_proxy and https_proxy.'
        )
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f'{name} cannot be {verb}: no such file or bucket. Check the URL.')
    if isinstance(error, PermissionError) or status in (401, 403):
        return PermissionError(
            f'{name} cannot be {verb}: {found}. Check the credentials, and that they have not expired.'
        )
    return ConnectionError(
        f'{name} could not be {verb} ({found if status else f"{type(error).__name__}: {found}"}). '
        'Check the URL, storage_options and the connection, and try again.'
    )


def http_failure(error: Exception) -> Exception | None:
    """fsspec reports every failure to reach a web page as a missing file. This is the true one, unless that is 404."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    is_failure = type(cause).__module__.startswith('aiohttp') or isinstance(cause, asyncio.TimeoutError)
    is_missing = getattr(cause, 'status', None) == 404 and not _is_from_proxy(cause)
    return cast(Exception, cause) if is_failure and not is_missing else None


def _is_from_proxy(error: BaseException | None) -> bool:
    return 'Proxy' in type(error).__name__ or getattr(error, 'status', None) == 407


def unless_secret(error: Exception) -> Exception | None:
    """The error, to be shown as a cause, unless its traceback holds a URL's secret."""
    text = ''.join(traceback.format_exception(error))
    return error if scrubbed(text) == text else None

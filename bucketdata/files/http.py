"""Settings for fsspec's HTTP client. Its defaults limit a whole download, ignore proxies and alter signed URLs."""

import logging
import re
import traceback
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from bucketdata.files.urls import scrubbed

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=15, sock_read=300)
_NEEDS_QUOTING = re.compile(r'[^!-~]|["<>\\^`{|}]|%(?![0-9A-Fa-f]{2})')


class _Request(aiohttp.ClientRequest):
    """Quotes only what cannot be sent as it is, since a server checks a signature against the very bytes."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        target = _NEEDS_QUOTING.sub(lambda match: quote(match[0], errors='surrogateescape'), url.raw_path_qs)
        origin = URL(f'{url.scheme}://{url.raw_authority}')
        super().__init__(method, URL(f'{origin}{target}', encoded=True), **options)


class _ProxiedRequest(_Request):
    """Takes the proxy that urllib would. aiohttp's `trust_env` would also send passwords from .netrc."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        proxy = getproxies().get(url.scheme)
        if proxy and options.get('proxy') is None and not proxy_bypass(url.raw_authority):
            options['proxy'] = URL(proxy if '://' in proxy else f'http://{proxy}')
        super().__init__(method, url, **options)


def http_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Our defaults, with the user's storage options laid over them."""
    logging.getLogger('fsspec.http').addFilter(_scrub)
    if 'get_client' in given:
        return dict(given)
    client = given.get('client_kwargs') or {}
    defaults: dict[str, Any] = {'timeout': _TIMEOUT, 'raise_for_status': _require_content}
    if 'request_class' in client or not given.get('encoded', True):
        return {**given, 'client_kwargs': {**defaults, **client}}
    defaults['request_class'] = _Request if 'trust_env' in client else _ProxiedRequest
    defaults['requote_redirect_url'] = False
    return {**given, 'encoded': True, 'client_kwargs': {**defaults, **client}}


async def _require_content(response: aiohttp.ClientResponse) -> None:
    """fsspec would take these answers, such as "not ready yet", for an empty file."""
    if response.method in ('GET', 'HEAD') and response.status in (202, 204, 205, *range(300, 400)):
        raise aiohttp.ClientResponseError(response.request_info, response.history, status=response.status)


def _scrub(record: logging.LogRecord) -> bool:
    """fsspec logs each URL, and each failure with its URL."""
    failure = ''.join(traceback.format_exception(*record.exc_info)) if record.exc_info else ''
    record.msg = scrubbed(record.getMessage() + failure)
    record.args = record.exc_info = None
    return True

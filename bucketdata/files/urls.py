"""The text of URLs: what may be shown of one, and which are the same but for their signatures."""

import re
from typing import Any

_URL = re.compile(r'(\w+::)*[A-Za-z][\w+.-]+://')
# On the web a user name alone is often a token. Elsewhere it may name a container, and ? is a wildcard.
_WEB_SECRETS = re.compile(r'(https?://)(?:[^/?\s]*@)?([^?#\s]*)(?:[?#]\S*)?', re.IGNORECASE)
_SECRET_QUERY = re.compile(r'\?[^/]*=.*')
# What follows the colon is a password, which may hold a slash, unless it is a port or the next link of a chain.
_PASSWORD = re.compile(r'(?<=://)[^/@:\s\[]*:(?!:|\d+(?:[/?]|::))[^@\s]*@')
_QUERY = re.compile(r'\?[^\s=]+=\S+')
# By the parameter that holds a signature, those that say only who has signed and for how long.
_SIGNING = {
    'x-amz-signature': 'x-amz-(algorithm|credential|date|expires|signedheaders|security-token)',
    'x-goog-signature': 'x-goog-(algorithm|credential|date|expires|signedheaders)',
    'signature': 'expires|awsaccesskeyid|googleaccessid|policy|key-pair-id|x-amz-security-token',
    'sig': 'expires|s(v|s|r|rt|p|pr|t|e|i|ip|koid|ktid|kt|ke|ks|kv)',
}


def is_url(name: Any) -> bool:
    return isinstance(name, str) and _URL.match(name) is not None and not name.startswith('file://')


def without_secrets(name: str) -> str:
    """A URL without its password and its query, for messages and manifests. Any other name stays as it is."""
    if not is_url(name):
        return name
    return _WEB_SECRETS.sub(r'\1\2', _SECRET_QUERY.sub('', _PASSWORD.sub('', name)))


def scrubbed(text: str) -> str:
    """Another library's message, without the secrets of any URL in it."""
    return _QUERY.sub('', _WEB_SECRETS.sub(r'\1\2', _PASSWORD.sub('', text)))


def unsigned(url: str) -> str:
    """The URL without a signature of a known scheme. The rest of its query stays, since that may choose the file."""
    address, _, query = url.partition('?')
    parameters = [(each.partition('=')[0].lower(), each) for each in query.split('&')]
    schemes = [f'{name}|{_SIGNING[name]}' for name, _ in parameters if name in _SIGNING]
    if not schemes:
        return url
    kept = [each for name, each in parameters if not re.fullmatch('|'.join(schemes), name)]
    return f'{address}?{"&".join(kept)}' if kept else address

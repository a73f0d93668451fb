"""What a user's code does to a small sample. Reading code cannot tell that, so it joins the fingerprint in a key."""

import logging
import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from bucketdata.cache.store import Key
from bucketdata.support.fingerprint import Unfingerprintable, fingerprint
from bucketdata.support.memos import note_memo

logger = logging.getLogger(__name__)

ANSWERS = 'answers on a sample'
SAMPLE_SIZE = 32
_SLOW_SECONDS = 1.0


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """A failure is an answer like any other. If it matters, the real run raises it and names its place."""
    try:
        return function(*arguments)
    except Exception as error:
        return f'raises {type(error).__name__}'


def probed(key: Key, answer: Callable[[], Any], containers: Sequence[Any], is_cached: Callable[[Key], bool]) -> Key:
    """`key` with a digest of `answer()`. `containers` are the dicts and lists that the code can reach.

    Raises `Unfingerprintable` if the answer depends on more than the sample.
    """
    sizes = list(map(len, containers))
    started = time.perf_counter()
    digest = fingerprint(first := attempt(answer), lenient=True)
    seconds = time.perf_counter() - started
    grown = [(each, size) for each, size in zip(containers, sizes, strict=True) if len(each) > size]
    if any(_is_numbering(container, size, first) for container, size in grown):
        raise Unfingerprintable(
            'it numbers tokens in a dict or a list as it meets them, which a hit would leave undone'
        )
    key = key._replace(description={**key.description, ANSWERS: digest})
    if is_cached(key):
        if seconds > _SLOW_SECONDS:
            logger.warning('Trying %r on a sample took %.1f s. To skip that, give it a cache_key.', key.name, seconds)
    elif fingerprint(attempt(answer), lenient=True) != digest:
        raise Unfingerprintable('it gave two different answers for one sample')
    for mapping, size in grown:
        if isinstance(mapping, dict):
            note_memo(mapping, size)
    return key


def _is_numbering(container: Any, old_size: int, answers: Any) -> bool:
    """Whether a dict has gained consecutive numbers, or the answers hold the positions that a list has gained."""
    if isinstance(container, dict):
        return _are_consecutive(list(islice(container.values(), old_size, None)))
    rows = [row for row in answers if isinstance(row, list)] if isinstance(answers, list) else []
    numbers = {token for row in rows for token in row if type(token) is int}
    return len(container) - old_size > 1 and numbers.issuperset(range(old_size, len(container)))


def _are_consecutive(values: list[Any]) -> bool:
    are_numbers = len(values) > 1 and all(type(value) is int for value in values)
    return are_numbers and values == list(range(values[0], values[0] + len(values)))

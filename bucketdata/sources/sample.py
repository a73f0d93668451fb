"""The first sentences of a source, on which the cache tries a reader that runs the user's code."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from bucketdata.files.reading import HEAD_BYTES, open_text
from bucketdata.sources.source import CHUNK_BYTES, Block, Origin, Source

_SENTENCES_SAMPLED = 32
# Comments, and faulty sentences that are skipped, end as sentences do. A sample that has fewer is made longer.
_FEWEST_SENTENCES = 16


def first_sentences(source: Source, wanted: Collection[str] | None) -> Any:
    """What the format makes of the start of the first file that has any sentence."""
    for number in sorted(source.spelled) or range(len(source.names)):
        for block in _ever_longer_starts(source, number):
            chunk = block.parse(wanted)[0]
            if len(chunk) >= _FEWEST_SENTENCES or len(block) >= CHUNK_BYTES:
                break
        if len(chunk):
            break
    return block.origin.format, vars(chunk)


def _ever_longer_starts(source: Source, number: int) -> Iterator[Block]:
    if not source.format._is_text:
        yield next(block for block in source.blocks() if block.origin.file == number)
        return
    start_of = _spelled_start if source.spelled else _stored_start
    scale = 1
    is_whole = False
    while not is_whole:
        head, text, is_whole = start_of(source, number, scale)
        yield Block(Origin(source._settled(head, source.names[number]), number), (), text)
        scale *= 2


def _spelled_start(source: Source, number: int, scale: int) -> tuple[bytes, bytes, bool]:
    sentences = list(islice(source.spelled[number](), scale * _SENTENCES_SAMPLED))
    text = b''.join(sentences)
    return text, text, len(sentences) < scale * _SENTENCES_SAMPLED


def _stored_start(source: Source, number: int, scale: int) -> tuple[bytes, bytes, bool]:
    """A file's head, as much of it as is to be parsed, and whether that is all of the file."""
    with open_text(source.files[number], source.encoding) as stream:
        head = stream.read(scale * HEAD_BYTES)
        is_cut = bool(stream.read(1))
    matches = source.format.boundary.finditer(head) if source.format.boundary else ()
    ends = [match.end() for match in islice(matches, scale * _SENTENCES_SAMPLED)]
    text = head[: ends[-1]] if ends and (is_cut or len(ends) == scale * _SENTENCES_SAMPLED) else head
    return head, text, not is_cut and len(text) == len(head)

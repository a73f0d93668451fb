"""Cuts a text file into blocks of at least `size` bytes that end where a sentence does."""

from collections.abc import Iterator

from bucketdata.errors import FormatError
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, TextStream, has_returns_alone
from bucketdata.sources.format import Format
from bucketdata.sources.limits import MAX_FAULTS_PER_CHUNK, MAX_SENTENCE_BYTES, TOO_LONG

_MOST_SKIPPED = 1 << 21


def ranges(stream: TextStream, format: Format, size: int) -> Iterator[tuple[int, int]]:
    """The blocks' places in a file that can be read in place. Only a little of each is read."""
    file = stream.file
    start = stream.mark_size
    boundary = format.boundary
    assert boundary is not None
    end = file.seek(0, 2)
    while True:
        file.seek(start + size)
        window = b''
        match = None
        while match is None and (more := file.read(len(window) + 4096)):
            window += more
            match = boundary.search(window)
            if match is None and len(window) > MAX_SENTENCE_BYTES:
                file.seek(0)
                line = 1 + sum(file.read(min(1 << 20, start - at)).count(b'\n') for at in range(0, start, 1 << 20))
                raise _too_long_error(file.read(size), line, format, stream.name)
        stop = end if match is None else start + size + match.end()
        yield start, stop
        if stop >= end:
            return
        start = stop


def cut_stream(head: bytes, stream: TextStream, format: Format, size: int) -> Iterator[bytes]:
    buffer = bytearray(head)
    line = 1
    boundary = format.boundary
    assert boundary is not None
    while True:
        if match := boundary.search(buffer, size):
            data = bytes(buffer[: match.end()])
            del match, buffer[: len(data)]
            line += data.count(b'\n')
            yield data
        elif len(buffer) > size + MAX_SENTENCE_BYTES:
            raise _too_long_error(bytes(buffer[:size]), line, format, stream.name)
        elif more := stream.read():
            buffer += more
        else:
            if buffer or line == 1:
                yield bytes(buffer)
            return


def cut_by_parsing(head: bytes, stream: TextStream, format: Format, size: int, skip: bool) -> Iterator[bytes]:
    """For a format without a boundary. A block ends where a sound sentence starts that another follows."""
    buffer = bytearray(head)
    line = 1
    margin = least_margin = size // 16 + 1
    while True:
        while len(buffer) <= size + margin and (more := stream.read()):
            buffer += more
        if len(buffer) <= size + margin:
            data = bytes(buffer)
            try:
                format._check_file_end(data)
            except ValueError as error:
                line += data.rstrip().count(b'\n')
                raise FormatError(f'{stream.name}:{line}: {error}') from error
            yield data
            return
        text = bytes(buffer[: size + margin])
        cut = format._quick_cut(text, size)
        if cut is None:
            chunk = format.parse_chunk(text, ())
            cut = next((start for start in chunk.starts[:-1].tolist() if start >= size), None)
        if cut is not None:
            data = text[:cut]
            margin = least_margin
            del buffer[: len(data)]
            line += data.count(b'\n')
            yield data
            continue
        # Parsing takes many times a buffer's size, so one that is past the limit grows little further.
        is_past_limit = any(why.startswith((TOO_LONG, LONE_CARRIAGE_RETURN)) for _, why in chunk.faults)
        is_hopeless = is_past_limit or (not skip and chunk.n_faulty >= MAX_FAULTS_PER_CHUNK)
        if margin > MAX_SENTENCE_BYTES or (is_hopeless and (not skip or margin > _MOST_SKIPPED)):
            offset, message = min(chunk.faults, default=(0, TOO_LONG))
            raise FormatError(f'{stream.name}:{line + offset}: {message}')
        margin *= 4


def _too_long_error(text: bytes, line: int, format: Format, name: str) -> FormatError:
    """The error for a sentence that starts in `text`, whose first line is `line`, and does not end."""
    assert format.boundary is not None
    start = max((match.end() for match in format.boundary.finditer(text)), default=0)
    line += text.count(b'\n', 0, start)
    if has_returns_alone(text[start:]):
        return FormatError(f'{name}:{line}: {LONE_CARRIAGE_RETURN}')
    # The format may know a remedy.
    messages = (message for _, message in format.parse_chunk(text[start:], ()).faults if message.startswith(TOO_LONG))
    return FormatError(f'{name}:{line}: {next(messages, TOO_LONG)}')

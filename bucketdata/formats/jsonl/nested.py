"""Finds the records in nested JSON, as `records='data.paragraphs.qas'` names them, and spells each as a line."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from bucketdata.errors import FormatError
from bucketdata.files.reading import File, not_utf8, open_text
from bucketdata.support.checks import shorten

# A whole value is in memory at once, as some ten times its size.
MAX_NESTED_BYTES = 1 << 28


def values_in(file: File, encoding: str) -> Iterator[Any]:
    """A file's one value, or each of its values if it has one to a line."""
    with open_text(file, encoding) as stream:
        text = bytearray()
        line = 1
        is_by_line = True
        while more := stream.read():
            searched = len(text)
            text += more
            while is_by_line and (stop := text.find(b'\n', searched) + 1):
                try:
                    values = [json.loads(text[:stop].decode())] if text[:stop].strip() else []
                except (ValueError, RecursionError):
                    is_by_line = False
                else:
                    yield from values
                    del text[:stop]
                    searched = 0
                    line += 1
            if len(text) > MAX_NESTED_BYTES:
                raise FormatError(
                    f'{file.name}:{line}: with records=, one JSON value may have {MAX_NESTED_BYTES >> 20} MiB. '
                    'Split the file, or give it a value to a line.'
                )
        if text.strip():
            yield _parsed(text, file.name, line)


def lines_of(values: Iterable[Any], path: str, bound: Collection[str], name: str) -> Iterator[bytes]:
    for value in values:
        try:
            for record in _records_in(value, path.split('.'), {}, bound):
                yield json.dumps(record, ensure_ascii=False).encode(errors='backslashreplace') + b'\n'
        except (LookupError, TypeError) as error:
            raise FormatError(f'{name}: records={path!r} does not fit: {error.args[0]}') from None


def _parsed(text: bytearray, name: str, first_line: int) -> Any:
    try:
        return json.loads(text.decode())
    except UnicodeDecodeError as error:
        line = first_line + text.count(b'\n', 0, error.start)
        raise FormatError(f'{name}:{line}: {not_utf8(error)}') from None
    except json.JSONDecodeError as error:
        found = shorten(error.doc[error.pos : error.pos + 100])
        line = first_line + error.lineno - 1
        raise FormatError(f'{name}:{line}: invalid JSON ({error.msg}) at {found}. Is the file whole?') from None
    except (ValueError, RecursionError):
        raise FormatError(f'{name}:{first_line}: the JSON is nested too deeply, or a number is too long.') from None


def _records_in(value: Any, path: Sequence[str], around: dict[str, Any], bound: Collection[str]) -> Iterator[Any]:
    """The records at the end of `path`, each with the keys of the objects around it, unless it has those itself.

    Other lists of records may be huge, so they are copied into a record only if a field is bound to them.
    """
    if isinstance(value, list):
        for item in value:
            yield from _records_in(item, path, around, bound)
    elif not isinstance(value, Mapping):
        raise TypeError(f'it leads to {shorten(json.dumps(value))}, and not to objects. Correct it.')
    elif not path:
        yield {**around, **value}
    elif path[0] not in value:
        raise LookupError(f'an object has no {path[0]!r}, but {shorten(", ".join(value), 200)}. Correct it.')
    else:
        others = {key: cell for key, cell in value.items() if key != path[0]}
        own = {key: cell for key, cell in others.items() if key in bound or not _holds_records(cell)}
        yield from _records_in(value[path[0]], path[1:], around | own, bound)


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def path_to(key: str, record: Mapping[str, Any]) -> str | None:
    """The keys that lead from a record to nested ones which have that key."""
    for name, cell in record.items():
        if _holds_records(cell) and key in cell[0]:
            return name
        if _holds_records(cell) and (inner := path_to(key, cell[0])):
            return f'{name}.{inner}'
    return None

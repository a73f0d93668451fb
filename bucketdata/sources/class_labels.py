"""The names that Hugging Face gives to the numbers of a `ClassLabel`, and keeps in a table's schema."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from bucketdata.errors import FormatError


def class_names_in(schema: Any) -> dict[str, list[str]]:
    """For each column that is a `ClassLabel`, or a list of those."""
    features = json.loads((schema.metadata or {}).get(b'huggingface', '{}')).get('info', {}).get('features', {})
    items = {name: each[0] if isinstance(each, list) else each.get('feature', each) for name, each in features.items()}
    return {name: each['names'] for name, each in items.items() if each.get('_type') == 'ClassLabel'}


def agreed_names(tables: Iterable[Mapping[str, list[str]]], column: str) -> list[str] | None:
    """A column's names in several tables, or `FormatError` if its numbers mean different things in them."""
    found = list(dict.fromkeys(tuple(names[column]) for names in tables if column in names))
    if len(found) > 1:
        raise FormatError(
            f'The column {column!r} numbers its classes as {list(found[0])} in one table, and as {list(found[1])} in '
            'another. Renumber one of them, as with align_labels_with_mapping.'
        )
    return list(found[0]) if found else None

"""JSON Lines: one object to a line, with a list for each token-level key."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from bucketdata.formats.chunk import Chunk, Fault, Findings
from bucketdata.formats.keyed_records import RecordReader, RecordTransform, column_of
from bucketdata.formats.reader import (
    MAX_FAULTS_PER_CHUNK,
    MAX_SENTENCE_BYTES,
    MAX_SENTENCE_TOKENS,
    TOO_LONG,
    shorten,
)
from bucketdata.formats.sources import Source
from bucketdata.streams import not_utf8

_MAX_NESTING = 100


@dataclass(frozen=True)
class JSONLinesReader(RecordReader):
    name = 'jsonl'
    suffixes = ('.jsonl', '.ndjson', '.json')
    boundary = re.compile(rb'\n')
    gap = 1

    def parse(self, text: bytes, wanted: Collection[str] | None) -> tuple[Chunk, Findings]:
        findings, places, records, start = Findings(text.count(b'\n')), [], [], 0
        for number, line in enumerate(text.split(b'\n')):
            if content := line.rstrip():
                try:
                    records.append(_record(content))
                    places.append((start, start + len(content), findings.n_found))
                except ValueError as error:
                    findings.faults += [Fault(number, str(error))] * (len(findings.faults) < MAX_FAULTS_PER_CHUNK)
                    findings.n_faulty += 1
                findings.n_found += 1
            start += len(line) + 1
        keys = dict.fromkeys(chain.from_iterable(records))
        columns = {
            key: column_of([record.get(key) for record in records]) for key in keys if wanted is None or key in wanted
        }
        starts, stops, numbers = np.array(places, np.int64).reshape(-1, 3).T
        lengths = np.array([max((len(v) for v in r.values() if type(v) is list), default=1) for r in records], np.int64)
        return Chunk(text, starts, stops, numbers, lengths, columns), findings


def _record(line: bytes) -> dict[str, Any]:
    if len(line) > MAX_SENTENCE_BYTES:
        raise ValueError(TOO_LONG)
    try:
        record = json.loads(line.decode())
    except UnicodeDecodeError as error:
        raise ValueError(not_utf8(error)) from None
    except (ValueError, RecursionError) as error:
        reason = getattr(error, 'msg', 'it is nested too deeply or a number is too long')
        raise ValueError(f'invalid JSON ({reason}): {shorten(line)}. Is there one whole object to a line?') from None
    if not isinstance(record, dict):
        raise ValueError(f'expected a JSON object, found {shorten(line)}. Is there one object to a line?')
    if any(type(value) is list and len(value) > MAX_SENTENCE_TOKENS for value in record.values()):
        raise ValueError(TOO_LONG)
    if line.count(b'[') + line.count(b'{') > _MAX_NESTING and _depth(record) > _MAX_NESTING:
        raise ValueError(f'the object is nested over {_MAX_NESTING} levels deep. Is this the right file?')
    return record


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [v for v in level if type(v) in (list, dict)]:
        depth, level = depth + 1, [item for v in level for item in (v.values() if type(v) is dict else v)]
    return depth


class JSONLines(RecordTransform):
    """One JSON object to a line: `JSONLines({'tokens': WORD, 'tags': TAG})`.

    `targets` lists the keys that a model predicts, by default the last. Lists that are read token by token must be
    equally long unless `aligned=False`. Reader options, given to `Dataset`: `encoding` and `on_error='skip'`.
    """

    def _source(self, data: Any, *, encoding: str = 'utf-8', on_error: str = 'raise', **unrelated: Any) -> Source:
        return self._open(data, JSONLinesReader(), encoding, on_error)

    def _spell(self, instance: Any) -> str:
        return json.dumps(self._record(instance), ensure_ascii=False) + '\n'

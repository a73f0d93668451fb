"""Makes one file of all ranks' parts."""

import logging
import mmap
import tempfile
from collections.abc import Sequence
from typing import IO, Any

from bucketdata.building.rows import Rows
from bucketdata.errors import StateError
from bucketdata.files.outputs import Output
from bucketdata.files.parts import Parts
from bucketdata.support.checksums import may_be_same
from bucketdata.writing.gold import Gold, require_blankable
from bucketdata.writing.merged_cells import MergedCells
from bucketdata.writing.part import Part, identity_of, read_last_part
from bucketdata.writing.request import Request
from bucketdata.writing.splicing import write_rows

logger = logging.getLogger(__name__)


def merge(request: Request, parts: Parts) -> None:
    """Write the file, with one part open at a time. The parts are removed only once it exists."""
    if not parts.exists():
        raise FileNotFoundError(f'{parts.name} holds no parts. Name the folder that the failed writer reported.')
    rows = request.rows
    output = request.output
    with tempfile.TemporaryFile(dir=parts.scratch) as joined:
        by_rank = _join(parts, joined, identity_of(rows))
        all_facts = [part.facts for part in by_rank]
        slots = {slot for facts in all_facts for slot in facts['slots']}
        predicted = {slot for facts in all_facts for slot in facts['predicted']}
        request = _as_the_parts_ask(request, all_facts)
        with mmap.mmap(joined.fileno(), 0, access=mmap.ACCESS_READ) as texts:
            merged = MergedCells(rows, by_rank, texts)
            gold = Gold(request, slots, predicted, merged.cells, any(facts.get('in part') for facts in all_facts))
            write_rows(request, merged, slots, gold)
    parts.remove()
    gold.report(merged.written, 'were in no batch that was written')
    if merged.overwritten and any(facts['repeats'] for facts in all_facts):
        problem = 'are in several batches, which gave one cell different values. Assign all of a cell in one batch'
        _report(rows, output, merged.overwritten, problem)
    if merged.unmerged:
        problem = 'were written twice with objects that cannot be merged. Assign strings, numbers or lists of them'
        _report(rows, output, merged.unmerged, problem)


def _join(parts: Parts, joined: IO[bytes], identity: str) -> list[Part]:
    """Copy every rank's part into one file. Each must be of the rows with that identity."""
    by_rank: list[Part] = []
    while not by_rank or len(by_rank) < by_rank[0].facts['world_size']:
        rank = len(by_rank)
        start = joined.tell()
        parts.append_to(joined, rank)
        part = read_last_part(joined, start, f'{parts.name}/{rank}')
        if not may_be_same(part.facts['rows'], identity):
            raise StateError(
                f'Rank {rank} wrote other data ({part.facts["rows"]}) than this ({identity}). '
                'Give every rank the same dataset or view.'
            )
        by_rank.append(part)
    joined.flush()
    return by_rank


def _as_the_parts_ask(request: Request, all_facts: Sequence[dict[str, Any]]) -> Request:
    if not request.blank and not any(facts.get('blank') for facts in all_facts):
        return request
    if any(facts['format'] == 1 for facts in all_facts):
        raise StateError('These parts are from a release that did not record what was assigned. Leave blank=True out.')
    require_blankable(request)
    return request._replace(blank=True)


def _report(rows: Rows, output: Output, numbers: set[int], problem: str) -> None:
    corpus, row = rows.corpus_of(min(numbers))
    logger.warning(
        '%s: only the last write counts for %d sentence(s), from %s. They %s.',
        output.name,
        len(numbers),
        corpus.locate(row),
        problem,
    )

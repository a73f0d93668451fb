"""`IdKind`: the further questions to a kind whose ids are stored, and the answers that most give."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from bucketdata.arrays.ids import IdColumn, NamedArrays
from bucketdata.arrays.interned import MergedColumn, TextColumn
from bucketdata.arrays.ragged import Array, Shard
from bucketdata.cache.probe import attempt
from bucketdata.cache.stage import Stage
from bucketdata.errors import StateError
from bucketdata.fields.counting import TokenCounts
from bucketdata.fields.kind import Beside, Counts, Kind, kind_of
from bucketdata.fields.shards import join_shards, open_column
from bucketdata.support.fingerprint import Fingerprinter, cache_key_of
from bucketdata.support.tagged_json import TaggedJSON

# Layers that earlier releases made lack this in their meta.
LAYER_REVISION = 2


class TypeIds(NamedTuple):
    """An id column's `meta` and `first` arrays. Then comes what `of_chunk` makes of each chunk and its types' `ids`."""

    meta: dict[str, Any]
    first: list[dict[str, Array]]
    ids: Array | None = None
    of_chunk: Callable[[TextColumn, Array], dict[str, Array]] | None = None


class IdKind(Kind):
    has_ids = True
    is_packable = True
    # The kinds of text column that can be counted, and that can be encoded, once for each type.
    # For a kind that `reads` other columns, a type is a token of each, with tabs between.
    counted_by_type: tuple[str, ...] = ()
    encoded_by_type: tuple[str, ...] = ()
    # Whether the ids come from code that is not ours or Python's, so that the cache must try it on a sample.
    needs_probe = True
    # Whether `encode_all` runs none of the user's code, and spends most of its time on a library's own threads.
    is_threaded = False

    @property
    def cache_key(self) -> Any:
        return cache_key_of(self.field)

    def key(self, printer: Fingerprinter) -> dict[str, Any]:
        """What decides the ids, with a readable entry for each thing, so that the log can say which has changed."""
        raise NotImplementedError

    def answers(self, sample: list[tuple[Any, ...]], with_ids: bool) -> list[Any]:
        """What the probe adds to the key for these cells. Tokens count too, since `unk` would hide their changes."""
        tokens = [attempt(lambda cells: list(self.tokens(*cells)), cells) for cells in sample]
        return tokens + [attempt(self.ids, *cells) for cells in sample if with_ids]

    def is_outdated(self, layer: NamedArrays, cells: Iterable[Any]) -> bool:
        """Whether an earlier release may have stored wrong values in this layer of its own.

        `cells` are those of all its rows, with `None` where a view has none. They are read only if they are asked for.
        """
        return False

    def require_ready(self, class_names: Callable[[], list[str] | None], corpus_name: str) -> None:
        """Raise if the field cannot make ids of a corpus whose column has those classes."""
        if self.uses_vocab and not hasattr(self.field, 'vocab') and 'transform' not in self.hooks:
            raise no_vocab_error(self.field)

    def own_classes(self, class_names: Callable[[], list[str] | None]) -> list[str] | None:
        """The classes of the field's column, if the field takes its cells as they stand."""
        return None

    def count_types(self, column: MergedColumn) -> TokenCounts | None:
        """The counts of `tokens` for a whole column, or `None` if they must be counted sentence by sentence."""
        return None

    def encode_types(self, column: MergedColumn) -> TypeIds | None:
        """The ids of a whole column, or `None` if they must be made sentence by sentence."""
        return None

    def types_giving(self, column: MergedColumn, tokens: Container[Any]) -> list[int]:
        """The types of which the field makes any of these tokens."""
        return []

    def remark_on_unseen(self, total: int, examples: list[str]) -> str:
        """Completes "field ...", for tokens that `encode` found no id for."""
        return f'has no id for {total} token(s), such as {", ".join(examples)}.'

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        """Some sentences' ids in arrays. Values that are no tensors go through `codec`, or else stay objects."""
        raise NotImplementedError

    def open(self, layer: NamedArrays, codec: TaggedJSON, neighbourhoods: Callable[[], list[Any]]) -> Any:
        """The column of a layer. Rows with equal `neighbourhoods` may be each other's context."""
        return open_column(layer, codec)

    def column_of(self, values: list[Any], origins: Sequence[tuple[Any, int] | None]) -> Any:
        return open_column(self.small_layer(values), TaggedJSON())

    def small_layer(self, values: list[Any]) -> NamedArrays:
        stage = Stage()
        stage.meta = join_shards(self.field.name, [self.to_shard(values, None)], np.arange(len(values)), stage.spool)
        stage.add('ids', stage.spool.finish())
        return stage

    def measure(self, column: Any, rows: Array) -> Counts:
        """The one source of sizes. `lens` are the sentences' only if the column `has_tokens`."""
        sizes = column.sizes.take(rows)
        return Counts(column.lengths.take(rows), sizes, sizes)

    def check(self, column: Any, beside: Beside) -> None:
        """Warn of what a model would trip over in these rows, or raise."""

    def padded_columns(self, column: Any) -> list[IdColumn]:
        """Those that a batch pads on every axis."""
        return [column] if isinstance(column, IdColumn) else []


def id_kind_of(field: Any) -> IdKind:
    """For a field that is known to have ids."""
    return cast(IdKind, kind_of(field))


def no_vocab_error(field: Any) -> StateError:
    return StateError(
        f'Field {field.name!r} has no vocabulary. Call its build(dataset) before the dataset is built, '
        'assign its .vocab, or pass use_vocab=False.'
    )

"""`Kind`: all that the core knows of a field. A kind of field is a file with its field's class and its `Kind`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch

from bucketdata.arrays.ids import Column
from bucketdata.arrays.ragged import Array
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.windows import Windows
from bucketdata.fields.own_compose import OwnCompose
from bucketdata.fields.placing import Placed, Placing
from bucketdata.support.checks import map_located, overrides

logger = logging.getLogger(__name__)

Maker = TypeVar('Maker', bound=Callable[..., Any])
# Gives a field's own cell in one sentence, and then those of the columns that it `reads`. With `filled=True`, another
# sentence's cell stands in for an empty one, to show how the column is spelled.
GetCells = Callable[..., tuple[Any, ...]]

# The column that says of each word whether a space comes before it, and its two values.
SPACES = '<spaces>'
SPACE = 'space'
NO_SPACE = 'none'

_HOOKS = ('preprocess', 'transform', 'compose')
_KINDS: dict[type, Callable[[Any, frozenset[str]], Any]] = {}
# For a class of fields, the kinds that an option chooses in place of its own.
_KINDS_BY_OPTION: dict[type, dict[str, Callable[[Any, frozenset[str]], Any]]] = {}


def kind_for(field_class: type, option: str = '') -> Callable[[Maker], Maker]:
    """Declare the kind of a class of fields and its subclasses.

    With `option`, it is the kind only of those fields whose attribute of that name is true.
    """
    if option:
        return cast(Callable[[Any], Any], partial(_KINDS_BY_OPTION.setdefault(field_class, {}).setdefault, option))
    return cast(Callable[[Any], Any], partial(_KINDS.setdefault, field_class))


def is_field(value: object) -> bool:
    return isinstance(value, tuple(_KINDS))


def kind_of(field: Any) -> Kind:
    """A field's kind as it is now. Only this asks which of its hooks are overridden."""
    hooks = frozenset(hook for hook in _HOOKS if overrides(field, hook)) if overrides(field, *_HOOKS) else frozenset()
    kind = kind_with(field, hooks)
    return cast(Kind, OwnCompose(kind) if 'compose' in hooks else kind)


def kind_with(field: Any, hooks: frozenset[str]) -> Any:
    """A field's kind as if just these hooks were overridden."""
    base = next(filter(_KINDS.__contains__, type(field).__mro__))
    make = _KINDS[base]
    for option, chosen in _KINDS_BY_OPTION.get(base, {}).items():
        make = chosen if getattr(field, option) else make
    return make(field, hooks)


class Counts(NamedTuple):
    """For each sentence: its length, what it takes from the budget, and what it adds to `step_tokens`."""

    lens: Array
    sizes: Array
    tokens: Array


class Beside(NamedTuple):
    """What a field's `check` is given: some `rows` of a corpus, and what the build has of them in other fields."""

    # Most checks never ask for the rows, which may be many millions.
    get_rows: Callable[[], Array]
    # Given a field's name, the sentences' lengths that it should agree with.
    lens: Callable[[str], Array]
    # The column of each active field that has ids, and each active encoder's kind and its column, by name.
    columns: Mapping[str, Any]
    encoders: Mapping[str, tuple[Any, Any]]
    # Gives a kind's cells for some rows.
    cells: Callable[[Any, Array], list[tuple[Any, ...]]]
    # Gives the place of a row, for a message.
    locate: Callable[[int], str]

    @property
    def rows(self) -> Array:
        return self.get_rows()

    def warn(self, name: str, are_concerned: Array, problem: str) -> None:
        """Count the rows that have a problem in a field, and name the first."""
        if are_concerned.any():
            place = self.locate(int(self.rows[are_concerned.argmax()]))
            logger.warning('%s: in field %r, %d sentence(s) have %s.', place, name, are_concerned.sum(), problem)


class Kind:
    """The questions that the core asks about a field. The answers here are for one that has no ids, such as `RawField`.

    `ids` defines what becomes of a sentence. To make batches, `place` lays a column of those out in arrays, and
    `assemble` turns the arrays into what each batch holds.
    """

    # The further columns that the field reads, by key or by a field that is bound there. Their cells come as `others`.
    reads: tuple[Any, ...] = ()
    has_ids = False
    uses_vocab = False
    # Whether each item of a cell that is a list is a token, and whether the cell must be such a list.
    reads_tokens = False
    needs_list = False
    # Whether the cell may be a number in place of that list, and whether an empty string means no value to the field.
    takes_number = False
    ignores_empty = False
    # What the batch holds: classes to predict, several ids for each token, or a matrix of tokens by tokens.
    is_label = False
    has_pieces = False
    is_chart = False
    is_packable = False
    # Whether the field has `labels`, `id2label` and `label2id`, once it has a vocabulary.
    has_classes = False
    # What its cells are, if they are ranges of characters in an encoder's text: 'spans' or 'answers'.
    ranges: str | None = None
    # How a pretrained model's rows are cut, if the field makes those.
    windows: Windows | None = None
    # For such a field: whether its batches have `labels` that are made of its own pieces, whether the model shifts
    # those to predict each next piece, and whether they are the target of a decoder, and so no input.
    labels_own_pieces = False
    is_causal = False
    feeds_decoder = False

    def __init__(self, field: Any, hooks: frozenset[str]) -> None:
        self.field = field
        self.hooks = hooks

    @property
    def refuses_string(self) -> bool:
        """Whether one string cannot be its cell."""
        return self.needs_list and not self.takes_number

    def around(self, kind: Kind) -> Kind:
        """The kind to count with, if `kind` is that of another field of this name. A wrapper puts itself around it."""
        return kind

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        """What `build` counts."""
        return ()

    def ids(self, cell: Any, *others: Any) -> Any:
        """One sentence's ids, as `sentence.fields` has them."""
        results = list(self.field.transform([cell]))
        if len(results) != 1:
            raise TypeError(f'transform() must give one value for each sentence, and gave {len(results)} for one')
        return results[0]

    def encode(self, cell: Any, *others: Any) -> Any:
        """`ids`, or a form of them that is cheaper for `column_of` and `to_shard`."""
        return self.ids(cell, *others)

    def encode_all(self, cells: list[tuple[Any, ...]], first: int) -> list[Any]:
        """`encode` for some sentences. An error becomes `FailedAt`, with positions that count from `first`."""
        return map_located(lambda each: self.encode(*each), cells, first)

    def length(self, ids: Any) -> int | None:
        """A sentence's length, or `None` if these ids are not those of its tokens."""
        return len(ids) if has_length(ids) else None

    def length_of_cells(self, cell: Any, *others: Any) -> int | None:
        """`length`, for a sentence that has no ids yet."""
        return self.length(self.ids(cell, *others))

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        """An assigned value as the field's own column holds it."""
        return value

    def column_of(self, values: list[Any], origins: Sequence[tuple[Any, int] | None]) -> Column:
        """A small column of some sentences' ids. `origins` are the columns and the rows that they stand for."""
        return ValueColumn(values.__getitem__)

    def is_cheap(self, column: Column) -> bool:
        """Whether its batches are small and run no code of the user's, so that many can be made ahead at once."""
        return False

    def place(self, ids: Taken, placing: Placing) -> Placed:
        return Placed([batch.values() for batch in ids.batches()])

    def assemble(self, placed: Placed, placing: Placing) -> list[Any]:
        """What each batch holds."""
        return list(placed.items)

    def spelled_out(self, composed: Any) -> Any:
        """What a batch holds, as one tensor with an entry for each token, if it has such a form."""
        return composed

    def spelled_like(self, composed: Any, tensor: torch.Tensor) -> Any:
        """The reverse of `spelled_out`."""
        return tensor

    def n_cells(self, composed: Any, is_packed: bool, is_counted: bool) -> int:
        """What a batch's field takes from the budget. `is_counted` says whether `size_by` names it."""
        tensor = self.spelled_out(composed)
        if not isinstance(tensor, torch.Tensor) or not tensor.numel():
            return 0
        return tensor.shape[: 1 if is_packed else 2].numel()


class ValueColumn(NamedTuple):
    value: Callable[[int], Any]


def has_length(value: Any) -> bool:
    return isinstance(value, Sized) and getattr(value, 'ndim', 1) > 0


def as_columns(reads: Any) -> tuple[Any, ...]:
    return (reads,) if isinstance(reads, str | int) else tuple(reads)


def refuse_hooks(field: Any, hooks: frozenset[str], remedy: str) -> None:
    """Raise if `preprocess` or `transform` is overridden, for a kind that would never call them."""
    if unused := sorted(hooks - {'compose'}):
        raise TypeError(f'{type(field).__name__}.{unused[0]} would never be called. {remedy}.')

"""`Derived`: any field, on values that are made from several columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from bucketdata.errors import FormatError
from bucketdata.fields.counting import Countable, datasets_in
from bucketdata.fields.id_kind import IdKind
from bucketdata.fields.kind import GetCells, Kind, as_columns, is_field, kind_for, kind_of, refuse_hooks
from bucketdata.fields.raw import RawField
from bucketdata.support.checks import map_located
from bucketdata.support.fingerprint import Fingerprinter

_OWN_ATTRIBUTES = ('name', 'field', 'fn', 'reads', 'write')


class Derived(RawField):
    """Runs a field on values that `fn` makes from several columns. It has that field's name and attributes.

    Args:
        field: Any field, such as a `LabelField`.
        fn: Takes the cell of the column that this is bound to, and then those of `reads`. It returns the field's value.
        reads: The other columns, named as the transform names them. They need no field of their own.
        write: Takes an assigned value and then the cells of `reads`, and returns the new cell. Without it, nothing
            can be assigned. It must itself refuse a value of the wrong length, as `zip(..., strict=True)` does.

    Reading `sentence.<name>` gives the cell, and not what `fn` makes of it.
    """

    def __init__(
        self,
        field: RawField,
        fn: Callable[..., Any],
        reads: Iterable[Any] = (),
        write: Callable[..., Any] | None = None,
    ) -> None:
        if not is_field(field) or not callable(fn) or not (write is None or callable(write)):
            raise TypeError(f'Derived takes a field, and functions as fn and write; got {field!r}, {fn!r}, {write!r}.')
        super().__init__(field.name, fn)
        self.field = field
        self.reads = as_columns(reads)
        self.write = write

    def __repr__(self) -> str:
        return f'Derived({self.field!r}, fn={getattr(self.fn, "__name__", self.fn)}, reads={list(self.reads)})'

    def __getattr__(self, name: str) -> Any:
        if name.startswith('_') or 'field' not in vars(self):
            raise AttributeError(f'Derived has no attribute {name!r}.')
        return getattr(self.field, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_ATTRIBUTES:
            vars(self)[name] = value
        else:
            setattr(self.field, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.field, name)

    def preprocess(self, sequence: Any) -> Any:
        """Call the inner field's `preprocess`, on a value that `fn` has made."""
        return self.field.preprocess(sequence)

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        """Call the inner field's `transform`, on values that `fn` has made."""
        return self.field.transform(sequences)

    def compose(self, batch: Iterable[Any]) -> Any:
        return self.field.compose(batch)

    def build(self, data: Any, *args: Any, **kwargs: Any) -> Derived:
        """Build the inner field on the derived values, with its own arguments."""
        if not all(isinstance(each, Countable) for each in datasets_in(data)):
            raise TypeError(f'Field {self.name!r} reads whole sentences, so build it on a Dataset or a Mixture.')
        self.field.build(data, *args, **kwargs)
        return self


@kind_for(Derived)
class DerivedKind:
    """Derives each sentence's value, and leaves the rest to the kind of the inner field."""

    reads_tokens = False
    needs_list = False
    takes_number = False
    refuses_string = False
    needs_probe = True
    is_threaded = False
    counted_by_type = ()
    encoded_by_type = ()

    def __init__(self, derived: Derived, hooks: frozenset[str], inner: Kind | None = None) -> None:
        refuse_hooks(derived, hooks, 'Override those of the field inside it')
        self._derived = derived
        self._inner = cast(IdKind, inner or kind_of(derived.field))
        self.reads = (*derived.reads, *self._inner.reads)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get('_inner'), name)

    def around(self, kind: Kind) -> DerivedKind:
        return DerivedKind(self._derived, frozenset(), self._inner.around(kind))

    def key(self, printer: Fingerprinter) -> dict[str, Any]:
        inner = self._inner.key(printer)
        return {**inner, 'derived by': [printer.digest(self._derived.fn), *inner.get('derived by', ())]}

    def answers(self, sample: list[tuple[Any, ...]], with_ids: bool) -> list[Any]:
        return IdKind.answers(cast(IdKind, self), sample, with_ids)

    def require_ready(self, class_names: Callable[[], list[str] | None], corpus_name: str) -> None:
        self._inner.require_ready(lambda: None, corpus_name)

    def own_classes(self, class_names: Callable[[], list[str] | None]) -> None:
        return None

    def tokens(self, *cells: Any) -> Iterable[Any]:
        return self._inner.tokens(*self._derive(cells))

    def ids(self, *cells: Any) -> Any:
        return self._inner.ids(*self._derive(cells))

    def encode(self, *cells: Any) -> Any:
        return self._inner.encode(*self._derive(cells))

    def encode_all(self, cells: list[tuple[Any, ...]], first: int) -> list[Any]:
        return self._inner.encode_all(map_located(self._derive, cells, first), first)

    def text(self, *cells: Any) -> Any:
        return cast(Any, self._inner).text(*self._derive(cells))

    def length_of_cells(self, *cells: Any) -> int | None:
        return self._inner.length_of_cells(*self._derive(cells))

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        derived = self._derived
        if derived.write is None:
            raise FormatError(
                f'Field {derived.name!r} is derived from its column, so its values cannot be written as they are. '
                'Give it write=, or bind a RawField to the column too and assign to that.'
            )
        cells = get_cells()
        n_own = 1 + len(derived.reads)
        # A column that is being predicted may be empty, and `fn` could fail on that. So the inner field is shown ''.
        value = self._inner.to_cell(value, lambda filled=False: ('', *cells[n_own:]))
        return derived.write(value, *cells[1:n_own])

    def _derive(self, cells: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inner field's value, and then the cells that it reads itself."""
        n_own = 1 + len(self._derived.reads)
        return cast(Callable[..., Any], self._derived.fn)(*cells[:n_own]), *cells[n_own:]

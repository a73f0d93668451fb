"""The field whose values stay Python objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from bucketdata.fields.kind import Kind, kind_for

Self = TypeVar('Self', bound='RawField')

_SPECIALS = ('pad', 'unk', 'bos', 'eos')


class RawField:
    """A field whose values pass through `fn` and are batched as a list."""

    def __init__(self, name: str, fn: Callable[[Any], Any] | None = None) -> None:
        self.name = name
        self.fn = fn

    def __repr__(self) -> str:
        settings = {name: getattr(self, name, None) for name in ('pad', 'unk', 'bos', 'eos', 'lower', 'fix_len')}
        shown = [
            repr(self.name),
            *(f'{name}={value!r}' for name, value in settings.items() if value or (value == 0 and name in _SPECIALS)),
        ]
        if self.fn is not None:
            shown.append(f'fn={getattr(self.fn, "__name__", self.fn)}')
        if not getattr(self, 'use_vocab', True):
            shown.append('use_vocab=False')
        if hasattr(self, 'vocab'):
            shown.append(f'vocab={len(self.vocab)}')
        return f'{type(self).__name__}({", ".join(shown)})'

    def preprocess(self, sequence: Any) -> Any:
        """Prepare one sentence's raw value for look-up."""
        return sequence if self.fn is None else self.fn(sequence)

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        """Yield what each sentence's raw value becomes, such as a tensor of ids."""
        for sequence in sequences:
            yield self.preprocess(sequence)

    def compose(self, batch: Iterable[Any]) -> Any:
        """Make one batch of some sentences' values, as `transform` gave them."""
        return list(batch)

    def build(self: Self, data: Any, min_freq: int = 1) -> Self:
        """Do nothing, since a raw field has no vocabulary."""
        return self


kind_for(RawField)(Kind)


class RawColumn:
    """A raw field's values are never stored: they are made when asked for and, in memory, remembered."""

    def __init__(self, kind: Kind, read: Callable[[int], tuple[Any, ...]], remember: bool) -> None:
        self._kind = kind
        self._read = read
        self._known: dict[int, Any] | None = {} if remember else None

    def value(self, row: int) -> Any:
        known = {} if self._known is None else self._known
        return known[row] if row in known else known.setdefault(row, self._kind.ids(*self._read(row)))

"""A row of a regrouped corpus, as a sentence. It holds no values: it reads and assigns those of its sources."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, cast

from bucketdata.corpus.corpus import Corpus
from bucketdata.transforms.overlay import ABSENT, Address, Link, Loan, Overlay
from bucketdata.transforms.sentence import Sentence, assign_slot

# A source's new cell and, if only one place of its last axis was assigned, that place.
Share = tuple[Any, int | None]


class Grouping(Protocol):
    """What this file needs of `Regrouped`, which imports it."""

    corpora: Sequence[Corpus]

    def sources(self, row: int, overlays: Sequence[Overlay]) -> list[Sentence]: ...

    def joined(self, row: int, slot: int, cells: Sequence[Any]) -> Any: ...

    def parted(self, row: int, slot: int, value: Any, cells: Sequence[Any]) -> Sequence[Share | None]: ...


class GroupOverlay(Overlay):
    """Passes what is assigned to a slot on to the sources' overlays, which are `targets`."""

    def __init__(self, grouping: Grouping) -> None:
        self.targets = [corpus.overlay for corpus in grouping.corpora]
        super().__init__(any(overlay.is_cached for overlay in self.targets))
        self._grouping = grouping

    def for_batch(self) -> Overlay:
        child = cast(GroupOverlay, super().for_batch())
        child.targets = [overlay.for_batch() for overlay in self.targets]
        return child

    def assign(
        self, row: int, address: Address, value: Any, is_prediction: bool, name: str = '', replaced: Any = ABSENT
    ) -> None:
        if isinstance(address, str):
            super().assign(row, address, value, is_prediction, name, replaced)
            # So that a writer reports it as not written.
            for overlay in self.targets:
                overlay.on_batches.setdefault(address, bytearray())
            return
        sources = self._grouping.sources(row, self.targets)
        shares = self._grouping.parted(row, address, value, [source.values[address] for source in sources])
        for source, share in zip(sources, shares, strict=True):
            if share is not None:
                _pass_on(source, address, share, is_prediction, name)


class GroupCells(Sequence[Any]):
    """A row's cells, joined from those of its sources whenever they are read. Without a `link` they are read-only."""

    def __init__(self, grouping: Grouping, row: int, sources: list[Sentence], link: Link | None) -> None:
        self.sources = sources
        self.link = link
        self._grouping = grouping
        self._row = row

    def __repr__(self) -> str:
        return repr(list(self))

    def __len__(self) -> int:
        return len(self.sources[0].values)

    def __getitem__(self, slot: Any) -> Any:
        slot = range(len(self))[slot]
        if isinstance(slot, range):
            return [self[position] for position in slot]
        return self._grouping.joined(self._row, slot, [source.values[slot] for source in self.sources])

    def __setitem__(self, slot: int, value: Any) -> None:
        cast(Link, self.link).assign(range(len(self))[slot], value)

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return list(self)


class GroupSentence(Sentence):
    """Pickled or copied, it holds its values itself, and has no sources."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in ('line', 'document', 'meta') or not isinstance(vars(self).get('values'), GroupCells):
                raise
            return getattr(self.values.sources[0], name)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), 'values': list(self.values)}

    def _stands_for(self) -> Sequence[Sentence]:
        return self.values.sources if isinstance(self.values, GroupCells) else [self]


def _pass_on(source: Sentence, slot: int, share: Share, is_prediction: bool, name: str) -> None:
    link = cast(Link, source.fields)
    cell, place = share
    earlier = link.overlay.predicted(link.row).get(slot)
    loan = Loan()
    if is_prediction:
        link.overlay.lend(link.row, loan)
    else:
        link.overlay.take_back(link.row)
    try:
        assign_slot(source, slot, cell, name)
    finally:
        loan.end()
    if is_prediction and place is not None:
        link.overlay.confine(link.row, slot, place, earlier)

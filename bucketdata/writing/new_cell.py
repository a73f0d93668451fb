"""`NewCell`: what was assigned to one cell, perhaps only in some places, as by one predicate."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from bucketdata.arrays.tensors import as_lists


class NewCell(NamedTuple):
    """`places` are those on the value's last axis that were predicted, unless all were."""

    value: Any
    places: Collection[int] | None = None
    is_edit: bool = False

    def over(self, earlier: NewCell) -> NewCell:
        if self.places is None:
            return self
        value = _with_places(earlier.value, self.value, self.places)
        if earlier.is_edit:
            return NewCell(value, self.places)
        return NewCell(value, None if earlier.places is None else {*earlier.places, *self.places})

    def alone(self) -> Any:
        """The value with `_` in the other places."""
        return self.value if self.places is None else _with_places([], as_lists(self.value), self.places)

    def keeps_labels(self) -> bool:
        """Whether it is a chart that has labels in its other columns."""
        value = as_lists(self.value)
        return self.places is not None and isinstance(value[0], list) and self.alone() != value


def _with_places(cell: Any, other: Any, places: Collection[int]) -> list[Any]:
    """A list or a chart like `other`, which has its values at those places of the last axis and else the `cell`'s."""
    cell = cell if isinstance(cell, list) else []
    filled = [*cell, *['_'] * (len(other) - len(cell))]
    if any(isinstance(item, list) for item in other):
        return [_with_places(own, row, places) for own, row in zip(filled, other, strict=False)]
    return [item if place in places else filled[place] for place, item in enumerate(other)]

"""Values that change with the epoch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bucketdata.checks import whole_number


class Schedule(ABC):
    values: list[Any]

    @abstractmethod
    def at(self, epoch: int) -> Any:
        """The value in that epoch."""


class EpochSchedule(Schedule):
    """Each value holds from its epoch until the next. Before the first, the value is `None`, which means none.

    >>> EpochSchedule({1: 2000, 5: 5000}).at(4)
    2000
    """

    def __init__(self, values: Mapping[int, Any]) -> None:
        if not values:
            raise ValueError('An EpochSchedule needs at least one epoch and value.')
        self.epochs = sorted(whole_number('An epoch', epoch) for epoch in values)
        self.values = [values[epoch] for epoch in self.epochs]

    def __repr__(self) -> str:
        return f'EpochSchedule({dict(zip(self.epochs, self.values, strict=True))})'

    def at(self, epoch: int) -> Any:
        """The value in that epoch."""
        begun = sum(first <= epoch for first in self.epochs)
        return self.values[begun - 1] if begun else None


class RepeatSchedule(Schedule):
    """One value for each epoch from 1, over and over. `None` means none.

    >>> RepeatSchedule(['a', 'b']).at(3)
    'a'
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = list(values)
        if not self.values:
            raise ValueError('A RepeatSchedule needs at least one value.')

    def __repr__(self) -> str:
        return f'RepeatSchedule({self.values})'

    def at(self, epoch: int) -> Any:
        """The value in that epoch."""
        return self.values[(epoch - 1) % len(self.values)]


def value_at(value: Any, epoch: int) -> Any:
    while isinstance(value, Schedule):
        value = value.at(epoch)
    return value


def telling_epochs(*values: Any) -> list[int]:
    """Epochs that between them show every combination that the schedules in `values` ever take."""
    schedules = [schedule for value in values for schedule in _schedules_in(value)]
    period = math.lcm(*(len(each.values) for each in schedules if isinstance(each, RepeatSchedule)))
    firsts = {1, *(epoch for each in schedules if isinstance(each, EpochSchedule) for epoch in each.epochs)}
    return sorted({first + offset for first in firsts for offset in range(period)})


def _schedules_in(value: Any) -> Iterator[Schedule]:
    if isinstance(value, Schedule):
        yield value
    for child in value.values if isinstance(value, Schedule) else value.values() if isinstance(value, Mapping) else ():
        yield from _schedules_in(child)

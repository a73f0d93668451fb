"""A pipeline's data, batch sizes and ops. They are checked as a whole, and looked up by mode, id and epoch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bucketdata.loading.buildable import Buildable
from bucketdata.pipeline.ops import Op, WordDropout, inner_op
from bucketdata.pipeline.running import Numbered
from bucketdata.support.checks import whole_number
from bucketdata.transforms.transform import all_fields

SPLITS = ('train', 'eval', 'test')


class Schedule(ABC):
    values: list[Any]

    @abstractmethod
    def at(self, epoch: int) -> Any:
        """The value in that epoch."""


class EpochSchedule(Schedule):
    """Gives a value for each epoch. Each holds from its epoch until the next value's. Earlier epochs get `None`.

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
        """Return the value in that epoch."""
        begun = sum(first <= epoch for first in self.epochs)
        return self.values[begun - 1] if begun else None


class RepeatSchedule(Schedule):
    """Gives its values in turn, one for each epoch from 1, and then starts again.

    A `None` among them leaves the data or the op out in that epoch.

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
        """Return the value in that epoch."""
        return self.values[(epoch - 1) % len(self.values)]


def value_at(value: Any, epoch: int) -> Any:
    while isinstance(value, Schedule):
        value = value.at(epoch)
    return value


def _distinct_epochs(*values: Any) -> list[int]:
    """A few epochs in which the schedules in `values` take every combination of values that they ever will."""
    schedules = [schedule for value in values for schedule in _schedules_in(value)]
    period = math.lcm(*(len(each.values) for each in schedules if isinstance(each, RepeatSchedule)))
    firsts = {1, *(epoch for each in schedules if isinstance(each, EpochSchedule) for epoch in each.epochs)}
    return sorted({first + offset for first in firsts for offset in range(period)})


def _schedules_in(value: Any) -> Iterator[Schedule]:
    children: Iterable[Any] = ()
    if isinstance(value, Schedule):
        yield value
        children = value.values
    elif isinstance(value, Mapping):
        children = value.values()
    for child in children:
        yield from _schedules_in(child)


class Recipe:
    def __init__(self, splits: Mapping[str, Any], batch_size: Any, ops: Iterable[Any]) -> None:
        self._splits = splits
        self._batch_size = batch_size
        self._ops = list(ops)
        self.epochs = _distinct_epochs(splits, batch_size, *self._ops)
        places = [(mode, epoch) for mode in SPLITS for epoch in self.epochs]
        uses = [(mode, ds_id, epoch, data) for mode, epoch in places for ds_id, data in self.data(mode, epoch).items()]
        if not uses:
            raise ValueError('A Pipeline needs data for at least one of train, eval and test.')
        self._ids = {ds_id for _, ds_id, _, _ in uses if ds_id is not None}
        self._check_names()
        for mode, ds_id, epoch, data in uses:
            if isinstance(data, Buildable):
                self.batch_size(mode, ds_id, epoch)  # Raises now if a later epoch would lack one.
                names = [field.name for field in all_fields(data._batch_transform)]
                for op in (inner_op(op) for _, op in self.ops(mode, ds_id, epoch)):
                    if isinstance(op, WordDropout) and op.field.name not in names:
                        raise ValueError(f'{op!r} meets data with only the fields {names}. Limit it by ds_id or mode.')
            elif isinstance(data, str | bytes) or not isinstance(data, Iterable):
                raise TypeError(f'{mode} must be a Dataset, a Mixture or an iterable of batches, got {data!r}.')
        if batch_size is not None and not any(isinstance(data, Buildable) for *_, data in uses):
            raise ValueError('batch_size is given, but all the data comes in batches already. Leave it out.')

    def data(self, mode: str, epoch: int) -> dict[str | None, Any]:
        """A split's data by id. Data that was given without one has the id `None`."""
        if mode not in SPLITS:
            raise ValueError(f'Unknown mode {mode!r}. The modes are {list(SPLITS)}.')
        split = value_at(self._splits[mode], epoch)
        by_id = split if isinstance(split, Mapping) else {None: split}
        return {ds_id: data for ds_id, entry in by_id.items() if (data := value_at(entry, epoch)) is not None}

    def batch_size(self, mode: str, ds_id: str | None, epoch: int) -> int:
        size = value_at(self._batch_size, epoch)
        while isinstance(size, Mapping):
            size = value_at(size.get(ds_id, size.get(mode)), epoch)
        where = f'{mode}{"" if ds_id is None else f" {ds_id!r}"} in epoch {epoch}'
        return whole_number(f'The batch_size for {where}', size)

    def ops(self, mode: str, ds_id: str | None, epoch: int) -> list[Numbered]:
        return [(number, op) for number, op in self._ops_at(epoch) if mode in op.mode and ds_id in op.ds_id]

    def _ops_at(self, epoch: int) -> list[Numbered]:
        return [(number, op) for number, entry in enumerate(self._ops) if (op := value_at(entry, epoch)) is not None]

    def _check_names(self) -> None:
        if bad := [i for i in self._ids if not isinstance(i, str) or i.startswith('!') or i in SPLITS]:
            raise ValueError(
                f"A dataset id must be a string that is not a mode and has no leading '!', got {bad[0]!r}."
            )
        for epoch in self.epochs:
            for _, op in self._ops_at(epoch):
                if not isinstance(op, Op):
                    raise TypeError(f'{op!r} is not an op. Wrap a function in Filter, SentenceOp or BatchOp.')
                if unknown := op.ds_id.names - self._ids:
                    raise ValueError(
                        f'{op!r} names the unknown ds_id {min(unknown)!r}. The ids are {sorted(self._ids)}.'
                    )
            sizes = [value_at(self._batch_size, epoch)]
            for by_name in (size for size in sizes if isinstance(size, Mapping)):
                if unknown := by_name.keys() - self._ids - set(SPLITS):
                    raise ValueError(f'batch_size names {min(unknown)!r}, not one of {[*SPLITS, *sorted(self._ids)]}.')
                sizes += [value_at(size, epoch) for size in by_name.values()]

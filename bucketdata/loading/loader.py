"""The data loader: a sampler's steps, composed ahead on a thread and counted as they are handed over."""

from __future__ import annotations

import copy
import inspect
import os
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, cast

import torch

from bucketdata.batches.batch import Batch, collate_fn
from bucketdata.batches.composer import Kinds, kinds_of
from bucketdata.batches.device import Transfer, default_device, transfer_to
from bucketdata.building.build import Build, Selection
from bucketdata.building.build_checks import warn_of_own_ids
from bucketdata.errors import StateError
from bucketdata.fields.raw import RawField
from bucketdata.loading.prefetch import prefetched, release, require_same_process
from bucketdata.loading.workers import begin_pass
from bucketdata.sampling.planner import PlannedBatch, Planner
from bucketdata.sampling.sampler import Pass, Sampler
from bucketdata.support.checks import overrides, whole_number
from bucketdata.transforms.transform import Transform

# Gathering and handing over have a cost for each call, which batches share in groups of up to this size.
_TOKENS_AT_ONCE = 40_000
_BATCHES_AT_ONCE = 128
_WORKER_OPTIONS = 'num_workers collate_fn timeout worker_init_fn multiprocessing_context generator prefetch_factor'


class BuildSampler(Sampler):
    """The sampler of a build. A pipeline limits it to some fields, and to the states of one epoch.

    `n_steps` cuts or extends every epoch to that many steps of the optimizer.
    """

    def __init__(self, build: Build, planner: Planner, n_steps: int | None, **options: Any) -> None:
        super().__init__(planner, **options)
        self._settings = replace(self._settings, steps=n_steps and n_steps * self._settings.accumulate)
        self._build = build
        self._only: Collection[str] | None = None
        self._only_epoch: int | None = None

    def __iter__(self) -> Iterator[list[int]]:
        fields = self.prepared(self._build.transform.flattened_fields)
        with closing(cast(Generator[PlannedBatch, None, None], super().__iter__())) as batches:
            yield from (_named(planned, fields) for planned in batches)

    def prepared(self, fields: list[RawField]) -> list[RawField]:
        """Those of the fields that a pass composes, numericalised."""
        fields = [field for field in fields if self._only is None or field.name in self._only]
        self._build.prepare(fields)
        return fields

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._only_epoch is not None:
            cursor, is_spent = self._read_state(state)
            if self._only_epoch not in (cursor.epoch, cursor.epoch + is_spent):
                raise StateError(
                    f'The state goes on in epoch {cursor.epoch + is_spent}, and this loader is for epoch '
                    f"{self._only_epoch}. Open the pipeline with epoch=state['epoch']."
                )
        super().load_state_dict(state)

    def for_epoch(self, epoch: int, only: Collection[str] | None) -> BuildSampler:
        """A copy for one epoch of a pipeline."""
        sampler = copy.copy(self)
        sampler._only = only
        sampler._only_epoch = epoch
        sampler.set_epoch(epoch)
        return sampler


class _Feed:
    """The batch sampler of the torch loader that runs the workers: the batches of the pass at hand."""

    def __init__(self) -> None:
        self.batches: Iterator[PlannedBatch] = iter(())

    def __iter__(self) -> Iterator[PlannedBatch]:
        return self.batches


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A torch `DataLoader` whose batches are composed `prefetch` ahead on a thread, and arrive on `device`.

    It takes torch's keywords. `device` defaults to the current CUDA device, or else the CPU, and `prefetch=0` uses no
    thread. A pass begins at its first `next()`, and keeps the epoch and the transform's mode of that moment.
    """

    def __init__(
        self,
        transform: Transform,
        *,
        device: torch.device | str | int | None = None,
        prefetch: int = 2,
        **kwargs: Any,
    ) -> None:
        # Without a generator of its own, every pass would draw a seed from the global one.
        kwargs['generator'] = kwargs.get('generator') or torch.Generator().manual_seed(torch.initial_seed())
        kwargs['collate_fn'] = kwargs.get('collate_fn') or collate_fn
        kwargs['pin_memory'] = kwargs.get('pin_memory', True)
        super().__init__(**kwargs)
        self.transform = transform
        self.device = device
        self.prefetch = whole_number('prefetch', prefetch, 0)
        self._workers: torch.utils.data.DataLoader[Any] | None = None
        self._owner: int | None = None
        self._passes: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_workers': None, '_iterator': None, '_owner': None, '_passes': None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return self._pass_ahead(self.prefetch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Choosing that of a state just loaded keeps its position."""
        forward_epoch(epoch, self.batch_sampler, self.sampler)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed over so far, as small, plain data that all ranks share."""
        return self._own_sampler('state_dict').state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. Under another budget or world size, the rest is planned anew."""
        self._own_sampler('load_state_dict').load_state_dict(state)

    def costliest_batch(self, *, quadratic: bool = False) -> Batch:
        """Return the next epoch's batch, on any rank, that takes the most of the budget, or of rows × length².

        Train on it first, and running out of memory happens in the first minute. The position does not move.
        """
        fields, transfer = self._begin()
        sampler = self._own_sampler('costliest_batch')
        step = _named(sampler._planner.costliest(sampler._settings, sampler.epoch, quadratic), fields)
        batch: Batch = transfer.receive(*transfer.send(partial(self._fetch, fields, transfer, step)))
        return batch

    def close(self) -> None:
        """End the passes in progress, and stop persistent workers. The loader can still be used."""
        for batches in list(self._passes):
            batches.close()
        if self._workers is not None and self._workers._iterator is not None and self._owner == os.getpid():
            self._workers._iterator._shutdown_workers()  # type: ignore[attr-defined]
        self._workers = None

    def _own_sampler(self, method: str) -> Sampler:
        if not isinstance(self.batch_sampler, Sampler):
            raise StateError(f'{method}() needs a bucketdata Sampler as batch_sampler, such as Dataset.build makes.')
        return self.batch_sampler

    def _begin(self) -> tuple[list[RawField], Transfer]:
        """The fields of a pass that begins now, numericalised before any worker is forked, and its transfer."""
        fields = self.transform.flattened_fields
        sampler = self.batch_sampler
        if isinstance(sampler, BuildSampler):
            fields = sampler.prepared(fields)
        if isinstance(self.dataset, Build):
            self.dataset.prepare(fields)
            warn_of_own_ids(self.dataset.rows)
        # Not before, since asking for a device initialises the driver, and then a forked process cannot use CUDA.
        return fields, transfer_to(default_device(self.device), self.pin_memory)

    def _pass_ahead(self, depth: int, onward: Transfer | None = None) -> Generator[Batch, None, None]:
        """A pass that is made `depth` ahead. The thread also hands batches that are on the CPU to `onward`."""
        batches = self._one_pass(depth, onward)
        self._passes.add(batches)
        return batches

    def _one_pass(self, depth: int, onward: Transfer | None) -> Generator[Batch, None, None]:
        fields, transfer = self._begin()
        sampler: Any = self.batch_sampler
        with ExitStack() as stack:
            build = sampler._build if isinstance(sampler, BuildSampler) else self.dataset
            if isinstance(build, Build):
                stack.enter_context(build.lending())
            is_ours = isinstance(sampler, Sampler) and not overrides(sampler, '__iter__')
            run = stack.enter_context(Pass(sampler)) if is_ours else None
            source: Iterator[Any]
            prepare = partial(_in_a_list, partial(ensure_composed, fields, transfer))
            if sampler is None or isinstance(self.dataset, torch.utils.data.IterableDataset):
                source = begin_pass(self)
            else:
                source = (_named(planned, fields) for planned in (run.batches() if run else sampler))
                if self.num_workers:
                    source = self._through_workers(source)
                elif run and (size := self._group_size(kinds := kinds_of(fields), sampler, depth)) > 1:
                    source = _in_groups(run.batches_with_arrays(), size)
                    prepare = partial(self._fetch_together, kinds, transfer)
                else:
                    prepare = partial(_in_a_list, partial(self._fetch, fields, transfer))
            stack.callback(release, source, owner := os.getpid())
            last = onward if onward is not None and transfer.device.type == 'cpu' else transfer
            groups = stack.enter_context(closing(prefetched(source, prepare, depth, last)))
            for batch in _emptying(groups):
                totals = run.advance() if run else None
                if totals and isinstance(batch, Batch) and batch._totals != totals:
                    vars(batch).update(step_tokens=totals.tokens, _totals=totals)
                yield batch
                if self.num_workers or depth:
                    require_same_process(owner)

    def _group_size(self, kinds: Kinds, sampler: Sampler, depth: int) -> int:
        """How many batches the thread makes at once."""
        is_ours = self.collate_fn is collate_fn and isinstance(self.dataset, Build)
        if not depth or not is_ours:
            return 1
        members = cast(Build, self.dataset).rows.members_in_use
        if not all(kind.is_cheap(member.columns[field.name]) for member in members for field, kind in kinds):
            return 1
        return min(_TOKENS_AT_ONCE // sampler.max_tokens, _BATCHES_AT_ONCE)

    def _through_workers(self, batches: Iterator[PlannedBatch]) -> Iterator[Any]:
        # Persistent workers serve one pass at a time, so a pass inside another gets workers of its own.
        busy = any(inspect.getgeneratorstate(each) == inspect.GEN_SUSPENDED for each in self._passes)
        # A forked process inherits this loader, but not its workers.
        persistent = self.persistent_workers and not busy and self._owner in (None, os.getpid())
        self._owner = os.getpid() if persistent else self._owner
        workers = self._workers if persistent else None
        if workers is None:
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS.split()}
            workers = torch.utils.data.DataLoader(
                self.dataset, batch_sampler=_Feed(), persistent_workers=persistent, **options
            )
        self._workers = workers if persistent else self._workers
        workers.batch_sampler.batches = batches  # type: ignore[union-attr]
        return begin_pass(workers)

    def _fetch(self, fields: list[RawField], transfer: Transfer, planned: PlannedBatch) -> Any:
        dataset: Any = self.dataset
        rows = dataset.__getitems__(planned) if hasattr(dataset, '__getitems__') else [dataset[i] for i in planned]
        if self.collate_fn is collate_fn:
            return Batch(rows)._compose(fields, transfer.widen)
        return ensure_composed(fields, transfer, self.collate_fn(rows))

    def _fetch_together(self, kinds: Kinds, transfer: Transfer, group: list[Any]) -> list[Batch]:
        build = cast(Build, self.dataset)
        batches = [Batch(Selection(build, indices, planned)) for planned, indices in group]
        return Batch._compose_together(batches, kinds, transfer.widen)


def _in_a_list(prepare: Callable[[Any], Any], item: Any) -> list[Any]:
    return [prepare(item)]


def _in_groups(batches: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """The first is one batch, so that a pass starts at once."""
    group = list(islice(batches, 1))
    while group:
        yield group
        group = list(islice(batches, size))


def _emptying(groups: Iterable[list[Any]]) -> Iterator[Any]:
    """Their items, each of which is freed as soon as its user drops it."""
    for group in groups:
        group.reverse()
        while group:
            yield group.pop()


def ensure_composed(fields: Sequence[RawField], transfer: Transfer, item: Any) -> Any:
    if isinstance(item, Batch) and (item._lens is None or list(item._composed) != [field.name for field in fields]):
        return item._compose(fields, transfer.widen)
    return item


def forward_epoch(epoch: int, *owners: Any) -> None:
    """Call the first `set_epoch` that there is."""
    for owner in owners:
        if hasattr(owner, 'set_epoch'):
            owner.set_epoch(epoch)
            return


def _named(indices: Iterable[int], fields: list[RawField]) -> PlannedBatch:
    """The indices as a `PlannedBatch` that names its fields, since a worker's transform may be in another mode."""
    planned = indices if isinstance(indices, PlannedBatch) else PlannedBatch(indices)
    planned.names = tuple(field.name for field in fields)
    return planned

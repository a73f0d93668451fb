"""The data loader: a sampler's steps, composed ahead on a thread and counted as they are handed over."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch

from bucketdata.checks import whole_number
from bucketdata.errors import StateError
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.hooks import overrides
from bucketdata.formats.transform import Transform
from bucketdata.loading.batch import Batch, collate_fn, is_plain_text
from bucketdata.loading.prefetch import ensure_composed, pass_epoch_on, prefetched, release
from bucketdata.loading.table import Table
from bucketdata.loading.tensors import default_device
from bucketdata.loading.transfer import Transfer, Transfers
from bucketdata.sampling.passes import Step
from bucketdata.sampling.sampler import Sampler

_WORKER_OPTIONS = 'num_workers collate_fn timeout worker_init_fn multiprocessing_context generator prefetch_factor'


class _Feed:
    """The batch sampler of the torch loader that runs the workers: the steps of the pass at hand."""

    def __init__(self) -> None:
        self.steps: Iterator[Step] = iter(())

    def __iter__(self) -> Iterator[Step]:
        return self.steps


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
        kwargs['pin_memory'] = kwargs.get('pin_memory', True) and torch.cuda.is_available()
        super().__init__(**kwargs)
        self.transform, self.device, self.prefetch = transform, device, whole_number('prefetch', prefetch, 0)
        self._only: Collection[str] | None = None
        self._transfers = Transfers()
        self._workers: torch.utils.data.DataLoader[Any] | None = None
        self._passes: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_workers': None, '_passes': None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        batches = self._one_pass()
        self._passes.add(batches)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Choosing that of a state just loaded keeps its position."""
        pass_epoch_on(epoch, self.batch_sampler, self.sampler)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over so far: small, plain data that is the same on every rank."""
        return self._own_sampler('state_dict').state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. Under another budget or world size, the rest is planned anew."""
        self._own_sampler('load_state_dict').load_state_dict(state)

    def costliest_batch(self, *, quadratic: bool = False) -> Batch:
        """The batch of the next epoch, on any rank, that takes the most of the budget, or of rows × length².

        Train on it first, and running out of memory happens in the first minute. The position does not move.
        """
        fields, transfer = self._begin()
        step = _named(self._own_sampler('costliest_batch')._costliest(quadratic), fields)
        batch: Batch = transfer.receive(*transfer.send(partial(self._fetch, fields, transfer, step)))
        return batch

    def close(self) -> None:
        """End the passes in progress, and stop persistent workers. The loader can still be used."""
        for batches in list(self._passes):
            batches.close()
        if self._workers is not None and self._workers._iterator is not None:
            self._workers._iterator._shutdown_workers()  # type: ignore[attr-defined]
        self._workers = None

    def _own_sampler(self, method: str) -> Sampler:
        if not isinstance(self.batch_sampler, Sampler):
            raise StateError(f'{method}() needs a bucketdata Sampler as batch_sampler, such as Dataset.build makes.')
        return self.batch_sampler

    def _begin(self) -> tuple[list[RawField], Transfer]:
        table = getattr(self.dataset, '_table', self.dataset)
        fields = active_fields(self.transform, table if isinstance(table, Table) else None, self._only)
        return fields, self._transfers.to(default_device(self.device), self.pin_memory)

    def _one_pass(self) -> Generator[Batch, None, None]:
        fields, transfer = self._begin()
        sampler: Any = self.batch_sampler
        run = sampler._begin() if getattr(type(sampler), '__iter__', None) is Sampler.__iter__ else None
        source: Iterator[Any]
        prepare = partial(ensure_composed, fields, transfer)
        if sampler is None or isinstance(self.dataset, torch.utils.data.IterableDataset):
            source = super().__iter__()
        else:
            source = (_named(step, fields) for step in (run.steps() if run else sampler))
            if self.num_workers:
                source = self._through_workers(source)
            else:
                prepare = partial(self._fetch, fields, transfer)
        any_thread = run is not None and self._runs_no_hooks(fields)
        try:
            with closing(prefetched(source, prepare, self.prefetch, transfer, any_thread)) as batches:
                for batch in batches:
                    if run:
                        tokens = sampler._advance(run)
                        if isinstance(batch, Batch):
                            batch.step_tokens = tokens
                    yield batch
            if run:
                run.finish()
        finally:
            if run:
                run.open = False
            release(source)

    def _runs_no_hooks(self, fields: list[RawField]) -> bool:
        """A user's code always runs on the same thread, whatever the timing."""
        plain = all(
            (isinstance(field, Field) and not overrides(field, 'compose')) or is_plain_text(field) for field in fields
        )
        return plain and isinstance(self.dataset, Table) and self.collate_fn is collate_fn and not self.num_workers

    def _through_workers(self, steps: Iterator[Step]) -> Iterator[Any]:
        # Persistent workers serve one pass at a time, so a pass inside another gets workers of its own.
        busy = any(inspect.getgeneratorstate(each) == inspect.GEN_SUSPENDED for each in self._passes)
        persistent = self.persistent_workers and not busy
        workers = self._workers if persistent else None
        if workers is None:
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS.split()}
            workers = torch.utils.data.DataLoader(
                self.dataset, batch_sampler=_Feed(), persistent_workers=persistent, **options
            )
        self._workers = workers if persistent else self._workers
        workers.batch_sampler.steps = steps  # type: ignore[union-attr]
        return iter(workers)

    def _fetch(self, fields: list[RawField], transfer: Transfer, step: Step) -> Any:
        dataset: Any = self.dataset
        rows = dataset.__getitems__(step) if hasattr(dataset, '__getitems__') else [dataset[i] for i in step]
        if self.collate_fn is collate_fn:
            return Batch(rows)._compose(fields, transfer.widen)
        return ensure_composed(fields, transfer, self.collate_fn(rows))


def active_fields(transform: Transform, table: Table | None, only: Collection[str] | None) -> list[RawField]:
    """The fields of a pass that begins now, numericalised."""
    fields = [field for field in transform.flattened_fields if only is None or field.name in only]
    if table is not None:
        table.prepare(fields)
    return fields


def _named(indices: Iterable[int], fields: list[RawField]) -> Step:
    """A worker's copy of the transform may be in another mode, so each step says which fields it wants."""
    step = indices if isinstance(indices, Step) else Step(indices)
    step.names = tuple(field.name for field in fields)
    return step

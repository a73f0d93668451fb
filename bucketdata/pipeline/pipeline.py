"""`Pipeline`: the loaders of a whole training run."""

from __future__ import annotations

import copy
import logging
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from bucketdata.checks import whole_number
from bucketdata.columns.arrays import Array
from bucketdata.dataset import Dataset
from bucketdata.loading.loader import DataLoader
from bucketdata.loading.options import BuildOptions
from bucketdata.loading.prefetch import set_epoch_of
from bucketdata.loading.table import CorpusTable, Table
from bucketdata.pipeline.applying import Numbered, OpRunner, PassThrough
from bucketdata.pipeline.mixture import Mixture
from bucketdata.pipeline.ops import MODES, Filter
from bucketdata.pipeline.recipe import SPLITS, Recipe
from bucketdata.sampling.sampler import Sampler

logger = logging.getLogger(__name__)

_SAMPLERS_KEPT = 16
_NO_WORKERS: dict[str, Any] = {'n_workers': 0, 'prefetch_factor': None, 'persistent_workers': False}


@dataclass(frozen=True)
class PipelineBenchmark:
    """`steps_per_sec` is that of the real loader. `stages` has each stage's seconds a step, measured on one thread."""

    steps: int
    steps_per_sec: float
    stages: dict[str, float]

    def __str__(self) -> str:
        width, total = max(map(len, self.stages)), sum(self.stages.values())
        rows = [f'{name:<{width}}  {1e3 * took:8.3f} ms  {took / total:6.1%}' for name, took in self.stages.items()]
        return '\n'.join([f'{self.steps} steps, {self.steps_per_sec:,.1f} a second', *rows])


class Pipeline:
    """Splits, batch sizes and ops, any of which a schedule may stand for.

    Args:
        train: A `Dataset`, a `Mixture`, a dict of them by id, or any other iterable of batches. So are `eval`, `test`.
        batch_size: A token budget, or a dict of them by mode, by id, or by mode and then id.
        ops: Filters run first, then sentence ops, then batch ops, each kind in the order given.
        options: Further arguments of `Dataset.build`. `shuffle` and `even` default to true for training only.

    A dataset is numericalised when it is first used. The transform's own train or eval mode is left as it is.
    """

    def __init__(
        self,
        train: Any = None,
        eval: Any = None,
        test: Any = None,
        batch_size: Any = None,
        ops: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        BuildOptions(1, **options)
        self._options = options
        self._recipe = Recipe({'train': train, 'eval': eval, 'test': test}, batch_size, ops or ())
        # Each with the vocabularies that it was made with, and their sizes then.
        self._tables: dict[int, tuple[Table, list[tuple[Any, int]]]] = {}
        self._samplers: dict[Any, Sampler] = {}

    def __repr__(self) -> str:
        return f'Pipeline(modes={self.modes()})'

    def __call__(
        self,
        mode: str,
        epoch: int = 1,
        ds_id: str | None = None,
        steps_per_epoch: int | None = None,
        output_keys: Collection[str] | None = None,
    ) -> AbstractContextManager[Any]:
        """A context manager for that epoch's loader, whose threads and workers end with the block.

        `steps_per_epoch` cuts or extends the epoch. Fields outside `output_keys` are never gathered.
        """
        return closing(self._loader(mode, epoch, ds_id, steps_per_epoch, output_keys))

    def modes(self, epoch: int | None = None) -> list[str]:
        """The modes that have data in that epoch, or in any."""
        epochs = self._recipe.epochs if epoch is None else [epoch]
        return [mode for mode in SPLITS if any(self._recipe.data(mode, each) for each in epochs)]

    def ds_ids(self, mode: str, epoch: int = 1) -> list[str | None]:
        """The ids that have data. Data that was given without an id has `None`."""
        return list(self._recipe.data(mode, epoch))

    def epochs(self, mode: str, total: int) -> list[int]:
        """The epochs from 1 to `total` in which a mode has data."""
        return [epoch for epoch in range(1, total + 1) if self._recipe.data(mode, epoch)]

    def transform(self, instance: Any, mode: str = 'infer', *, epoch: int = 1, ds_id: str | None = None) -> Any:
        """One raw sentence as a batch of its input fields, after that mode's ops; `None` if a filter rejects it."""
        if isinstance(instance, str | os.PathLike):
            raise TypeError(f'transform() takes a list of tokens, got {instance!r}. Split the sentence first.')
        if mode not in MODES:
            raise ValueError(f'Unknown mode {mode!r}. The modes are {list(MODES)}.')
        candidates = [
            item for split in (mode, *SPLITS) if split in SPLITS for item in self._recipe.data(split, epoch).items()
        ]
        named = [data for name, data in candidates if ds_id in (None, name) and isinstance(data, Dataset | Mixture)]
        if not named:
            ids = list(dict.fromkeys(name for name, _ in candidates))
            raise ValueError(f'No Dataset or Mixture with ds_id={ds_id!r} says how to read it. The ids are {ids}.')
        transform = copy.copy(named[0].transform)
        transform.eval()
        alone = {'distributed': False, 'rank': 0, 'world_size': 1, 'prefetch': 0, **_NO_WORKERS}
        options = replace(self._build_options(mode, 2**40), **alone)
        dataset, ops = Dataset(transform, [instance]), self._recipe.ops(mode, ds_id, epoch)
        table = dataset._make_table(options)
        sampler = dataset._make_sampler(table, options, _kept(table, ops))
        sampler.set_epoch(epoch)
        return next(iter(options.make_loader(table, sampler, collate_fn=_collate(ops))), None)

    def get_results(
        self, mode: str = 'train', epoch: int = 1, ds_id: str | None = None, num_steps: int = 1
    ) -> list[Any]:
        """An epoch's first batches, to look at."""
        with self(mode, epoch, ds_id) as loader:
            return list(islice(loader, whole_number('num_steps', num_steps)))

    def benchmark(
        self, mode: str = 'train', epoch: int = 1, ds_id: str | None = None, num_steps: int = 100
    ) -> PipelineBenchmark:
        """Time up to `num_steps` steps. Print the result for a table by stage and op."""
        timings: Counter[str] = Counter()
        seconds = []
        for stages in (None, timings):
            with closing(self._loader(mode, epoch, ds_id, None, None, stages)) as loader:
                started = time.perf_counter()
                steps = sum(1 for _ in islice(loader, whole_number('num_steps', num_steps)))
                seconds.append(time.perf_counter() - started)
        if not steps:
            raise ValueError(f'{mode} has no batches in epoch {epoch}.')
        rest = {'plan and transfer' if isinstance(loader, DataLoader) else 'source': seconds[1] - sum(timings.values())}
        return PipelineBenchmark(
            steps, steps / seconds[0], {name: t / steps for name, t in {**timings, **rest}.items()}
        )

    def _build_options(self, mode: str, batch_size: int) -> BuildOptions:
        defaults = {'shuffle': mode == 'train', 'even': mode == 'train'}
        return BuildOptions(batch_size, **{**defaults, **self._options}).resolved()

    def _select(self, mode: str, epoch: int, ds_id: str | None) -> tuple[str | None, Any]:
        by_id = self._recipe.data(mode, whole_number('epoch', epoch))
        if not by_id:
            raise ValueError(f'{mode} has no data in epoch {epoch}. The modes that have are {self.modes(epoch)}.')
        if ds_id is None and len(by_id) == 1:
            return next(iter(by_id.items()))
        if ds_id not in by_id:
            raise ValueError(f'{mode} has no ds_id={ds_id!r} in epoch {epoch}. The ids are {list(by_id)}.')
        return ds_id, by_id[ds_id]

    def _loader(
        self,
        mode: str,
        epoch: int,
        ds_id: str | None,
        steps: int | None,
        only: Collection[str] | None,
        timings: Counter[str] | None = None,
    ) -> DataLoader | PassThrough:
        ds_id, data = self._select(mode, epoch, ds_id)
        ops, only = self._recipe.ops(mode, ds_id, epoch), [only] if isinstance(only, str) else only
        steps = None if steps is None else whole_number('steps_per_epoch', steps)
        if not isinstance(data, Dataset | Mixture):
            options = self._build_options(mode, 1)
            set_epoch_of(data, epoch)
            return PassThrough(data, OpRunner(ops, timings), (options.seed, epoch, options.rank or 0), steps, only)
        names = [field.name for field in data.transform.flattened_fields]
        if unknown := set(only or ()) - set(names):
            raise ValueError(f'output_keys names {min(unknown)!r}, and the active fields are {names}.')
        options = self._build_options(mode, self._recipe.batch_size(mode, ds_id, epoch))
        table = self._table(data, options)
        sampler = copy.copy(self._sampler(data, table, options, ops, steps))
        sampler.set_epoch(epoch)
        sampler._only_epoch = epoch
        if timings is not None:
            options = replace(options, prefetch=0, **_NO_WORKERS)
        return options.make_loader(table, sampler, only, collate_fn=_collate(ops, timings))

    def _table(self, data: Dataset | Mixture, options: BuildOptions) -> Table:
        """Made again only if a vocabulary was replaced or has grown."""
        fields = data.transform._all_fields()
        vocabs = [(vocab, len(vocab)) for field in fields if (vocab := getattr(field, 'vocab', None))]
        table, made_with = self._tables.get(id(data), (None, None))
        if table is None or made_with != vocabs:
            table = data._make_table(options)
            self._tables[id(data)] = table, vocabs
        if isinstance(data, Dataset):
            assert isinstance(table, CorpusTable)
            data._serve(table, options)
        return table

    def _sampler(
        self, data: Any, table: Table, options: BuildOptions, ops: list[Numbered], steps: int | None
    ) -> Sampler:
        """Kept for later epochs, since filters may be slow and layouts take time."""
        key = table, options, steps, *(op for _, op in ops if isinstance(op, Filter))
        if key not in self._samplers:
            sampler: Sampler = data._make_sampler(table, options, _kept(table, ops))
            sampler._settings = replace(sampler._settings, steps=steps)
            options.compare_ranks(table, sampler)
            if len(self._samplers) >= _SAMPLERS_KEPT:
                del self._samplers[next(iter(self._samplers))]
            self._samplers[key] = sampler
        return self._samplers[key]


def _kept(table: Table, ops: list[Numbered]) -> Array:
    kept = np.arange(len(table))
    for op in (op for _, op in ops if isinstance(op, Filter)):
        before, kept = len(kept), kept[op._keeps(table, kept)]
        if len(kept) < before:
            logger.warning('%r left out %d of %d sentences.', op, before - len(kept), before)
    return kept


def _collate(ops: list[Numbered], timings: Counter[str] | None = None) -> OpRunner | None:
    ops = [(number, op) for number, op in ops if not isinstance(op, Filter)]
    return OpRunner(ops, timings) if ops or timings is not None else None

"""`Pipeline`: the loaders of a whole training run."""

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

from bucketdata.arrays.ragged import Array
from bucketdata.building.build import Build
from bucketdata.building.build_checks import unserved_predictions
from bucketdata.dataset import Dataset
from bucketdata.fields.snapshot import FieldSnapshot
from bucketdata.loading.buildable import Buildable
from bucketdata.loading.loader import BuildSampler, DataLoader
from bucketdata.loading.options import BuildOptions
from bucketdata.loading.wrappers import set_epoch_of
from bucketdata.pipeline.ops import MODES, Filter, kept_by
from bucketdata.pipeline.pass_through import PassThrough
from bucketdata.pipeline.recipe import SPLITS, Recipe
from bucketdata.pipeline.running import Numbered, OpRunner
from bucketdata.sampling.budget import NO_CAP
from bucketdata.support.checks import Remarks, whole_number
from bucketdata.transforms.transform import all_fields

logger = logging.getLogger(__name__)

_SAMPLERS_KEPT = 16
_NO_WORKERS: dict[str, Any] = {'n_workers': 0, 'prefetch_factor': None, 'persistent_workers': False}


@dataclass(frozen=True)
class PipelineBenchmark:
    """What `Pipeline.benchmark` measured.

    `steps_per_sec` is the speed of the real loader. `stages` has the seconds that each stage takes in a step, when all
    run on one thread.
    """

    steps: int
    steps_per_sec: float
    stages: dict[str, float]

    def __str__(self) -> str:
        width = max(map(len, self.stages))
        total = sum(self.stages.values())
        rows = [f'{name:<{width}}  {1e3 * took:8.3f} ms  {took / total:6.1%}' for name, took in self.stages.items()]
        return '\n'.join([f'{self.steps} steps, {self.steps_per_sec:,.1f} a second', *rows])


class Pipeline:
    """Makes the loaders of a whole run from splits, batch sizes and ops, any of which may be a schedule.

    Args:
        train: A `Dataset`, a `Mixture`, a dict of them by id, or any other iterable of batches. `eval` and `test`
            take the same.
        batch_size: A token budget, or a dict of them by mode, by id, or by mode and then id.
        ops: Filters run first, then sentence ops, then batch ops, each kind in the order given.
        options: Further arguments of `Dataset.build`. `shuffle` and `even` default to true for training only, and
            `accumulate` is for training only.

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
        if BuildOptions(NO_CAP, **options).accumulate > 1 and train is None:
            raise ValueError('accumulate is for training, and this Pipeline has no train data. Leave it out.')
        self._options = options
        self._recipe = Recipe({'train': train, 'eval': eval, 'test': test}, batch_size, ops or ())
        # By the `id` of its data, each build and what it was made from.
        self._builds: dict[int, tuple[Build, list[Any]]] = {}
        self._samplers: dict[Any, BuildSampler] = {}
        self._remarks = Remarks(logger)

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
        """Open that epoch's loader, as a context manager. Its threads and workers end with the block.

        `steps_per_epoch` cuts or extends the epoch to that many steps of the optimizer. With `output_keys`, batches
        have only the fields of those names, and the others cost nothing.
        """
        return closing(self._loader(mode, epoch, ds_id, steps_per_epoch, output_keys))

    def modes(self, epoch: int | None = None) -> list[str]:
        """List the modes that have data in that epoch, or in any."""
        epochs = self._recipe.epochs if epoch is None else [epoch]
        return [mode for mode in SPLITS if any(self._recipe.data(mode, each) for each in epochs)]

    def ds_ids(self, mode: str, epoch: int = 1) -> list[str | None]:
        """List the ids that have data. Data that was given without an id has `None`."""
        return list(self._recipe.data(mode, epoch))

    def epochs(self, mode: str, total: int) -> list[int]:
        """List the epochs from 1 to `total` in which a mode has data."""
        return [epoch for epoch in range(1, total + 1) if self._recipe.data(mode, epoch)]

    def transform(self, instance: Any, mode: str = 'infer', *, epoch: int = 1, ds_id: str | None = None) -> Any:
        """Make a batch of one raw sentence's input fields, after that mode's ops. `None` if a filter rejects it."""
        if isinstance(instance, str | os.PathLike):
            raise TypeError(f'transform() takes a list of tokens, got {instance!r}. Split the sentence first.')
        if mode not in MODES:
            raise ValueError(f'Unknown mode {mode!r}. The modes are {list(MODES)}.')
        candidates = [
            item for split in (mode, *SPLITS) if split in SPLITS for item in self._recipe.data(split, epoch).items()
        ]
        named = [(name, data) for name, data in candidates if ds_id in (None, name) and isinstance(data, Buildable)]
        if not named:
            ids = list(dict.fromkeys(name for name, _ in candidates))
            raise ValueError(f'No Dataset or Mixture with ds_id={ds_id!r} says how to read it. The ids are {ids}.')
        if len(dict(named)) == 1:
            ds_id = named[0][0]
        transform = copy.copy(named[0][1].transform)
        transform.eval()
        alone = {'distributed': False, 'rank': 0, 'world_size': 1, 'prefetch': 0, **_NO_WORKERS}
        # `size_by` and `tokens_by` may name targets, which a raw sentence lacks.
        options = replace(self._build_options(mode, NO_CAP), size_by=None, tokens_by=None, accumulate=1, **alone)
        dataset = Dataset(transform, [instance])
        ops = self._recipe.ops(mode, ds_id, epoch)
        build = dataset._make_build(options)
        sampler = options.make_sampler(build, _kept(build, ops)).for_epoch(epoch, None)
        return next(iter(options.make_loader(transform, build, sampler, _collate(ops, options))), None)

    def get_results(
        self, mode: str = 'train', epoch: int = 1, ds_id: str | None = None, num_steps: int = 1
    ) -> list[Any]:
        """Return an epoch's first batches, to look at."""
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
        fixed = {} if mode == 'train' else {'accumulate': 1}
        return BuildOptions(batch_size, **{**defaults, **self._options, **fixed}).resolved()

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
        ops = self._recipe.ops(mode, ds_id, epoch)
        only = [only] if isinstance(only, str) else only
        steps = None if steps is None else whole_number('steps_per_epoch', steps)
        if not isinstance(data, Buildable):
            options = self._build_options(mode, NO_CAP)
            set_epoch_of(data, epoch)
            steps = steps and steps * options.accumulate
            return PassThrough(data, OpRunner(ops, timings), (options.seed, epoch, options.rank or 0), steps, only)
        names = [field.name for field in data._batch_transform.flattened_fields]
        if unknown := set(only or ()) - set(names):
            raise ValueError(f'output_keys names {min(unknown)!r}, and the active fields are {names}.')
        options = self._build_options(mode, self._recipe.batch_size(mode, ds_id, epoch))
        build = self._build(data, options)
        for message in unserved_predictions(build.rows) if mode == 'train' else ():
            self._remarks.say(message)
        sampler = self._sampler(data, build, options, ops, steps).for_epoch(epoch, only)
        if timings is not None:
            options = replace(options, prefetch=0, **_NO_WORKERS)
        return options.make_loader(data._batch_transform, build, sampler, _collate(ops, options, timings))

    def _build(self, data: Buildable, options: BuildOptions) -> Build:
        """The data's build. It is made again only if its fields, its edits or the shape of its batches have changed."""
        build, inputs = self._builds.get(id(data), (None, None))
        if build is None or inputs != _inputs_of(data) or build.shaping != options.shaping:
            if isinstance(data, Dataset):
                data._warn_if_bypassed()
            self._samplers = {key: sampler for key, sampler in self._samplers.items() if key[0] is not build}
            build = data._make_build(options)
            self._builds[id(data)] = build, _inputs_of(data)
        if isinstance(data, Dataset):
            data._serve(build, options)
        return build

    def _sampler(
        self, data: Buildable, build: Build, options: BuildOptions, ops: list[Numbered], steps: int | None
    ) -> BuildSampler:
        """Samplers are kept for later epochs, since filters may be slow and layouts take time."""
        key = build, options, steps, *(op for _, op in ops if isinstance(op, Filter))
        if key not in self._samplers:
            sampler = options.make_sampler(build, _kept(build, ops), steps)
            options.compare_ranks(data._batch_transform, sampler)
            if len(self._samplers) >= _SAMPLERS_KEPT:
                del self._samplers[next(iter(self._samplers))]
            self._samplers[key] = sampler
        return self._samplers[key]


def _inputs_of(data: Buildable) -> list[Any]:
    return [
        (*map(FieldSnapshot, all_fields(each.transform)), each.max_len, each._n_edits()) for each in data._datasets()
    ]


def _kept(build: Build, ops: list[Numbered]) -> Array:
    kept = np.arange(len(build))
    for op in (op for _, op in ops if isinstance(op, Filter)):
        before = len(kept)
        kept = kept_by(op, build, kept)
        if len(kept) < before:
            logger.warning('%r left out %d of %d sentences.', op, before - len(kept), before)
    return kept


def _collate(ops: list[Numbered], options: BuildOptions, timings: Counter[str] | None = None) -> OpRunner | None:
    ops = [(number, op) for number, op in ops if not isinstance(op, Filter)]
    return OpRunner(ops, timings, options.budget, options.size_by) if ops or timings is not None else None

"""`Buildable`: what a `Dataset` and a `Mixture` share, from `build()` to a loader."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from bucketdata.building.build import Build
from bucketdata.fields.field import Countable
from bucketdata.loading.loader import DataLoader
from bucketdata.loading.options import BuildOptions
from bucketdata.support.checks import overrides
from bucketdata.transforms.transform import Transform


class Buildable(Countable):
    """Data that `build()` turns into a `loader`."""

    transform: Transform
    _built: tuple[Build, BuildOptions] | None = None

    @cached_property
    def loader(self) -> DataLoader:
        """The loader of the latest `build`."""
        build, options = self._latest('loader')
        return options.make_loader(self.transform, self._served(build), options.make_sampler(build))

    def _make_build(self, options: BuildOptions) -> Build:
        raise NotImplementedError

    def _served(self, build: Build) -> Any:
        """The loader's torch dataset."""
        return build

    def _latest(self, wanted: str) -> tuple[Build, BuildOptions]:
        if self._built is None:
            raise AttributeError(f'A {type(self).__name__} has no {wanted} before build() is called.')
        return self._built

    def _rebuild(self, options: BuildOptions) -> None:
        self._built = self._make_build(options), options
        vars(self).pop('loader', None)
        options.compare_ranks(self.transform, self.loader.batch_sampler)


def make_build(data: Buildable, options: BuildOptions) -> Build:
    """A build of the data as it is now, which leaves its own `loader` alone."""
    if isinstance(data, torch.utils.data.Dataset) and overrides(data, '__getitem__'):
        warnings.warn(
            f"A Mixture or a Pipeline reads a dataset's rows itself, so {type(data).__name__}.__getitem__ has no "
            'effect there. Assign the changes to the sentences, or make them in a SentenceOp.',
            stacklevel=2,
        )
    return data._make_build(options)


def options_of(data: Buildable) -> BuildOptions:
    """Those of the latest build."""
    if not isinstance(data, Buildable) or data._built is None:
        raise TypeError(f'Give a Dataset or a Mixture on which build() was called. This {type(data).__name__} is none.')
    return data._built[1]


def loader_like(data: Buildable, **changes: Any) -> DataLoader:
    """A new loader of the latest build, with other options for its plans or its device."""
    options, build = replace(options_of(data), **changes), data._latest('loader')[0]
    sampler = options.make_sampler(build)
    options.compare_ranks(data.transform, sampler)
    return options.make_loader(data.transform, data._served(build), sampler)

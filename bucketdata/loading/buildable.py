"""`Buildable`: what a `Dataset` and a `Mixture` share, from `build()` to a loader."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

from bucketdata.building.build import Build
from bucketdata.fields.counting import Countable, TokenCounts
from bucketdata.fields.id_kind import IdKind
from bucketdata.fields.kind import kind_of
from bucketdata.fields.raw import RawField
from bucketdata.loading.loader import DataLoader
from bucketdata.loading.options import BuildOptions
from bucketdata.transforms.transform import Transform, field_named, slots_of


class Buildable(Countable):
    """Data that `build()` turns into a `loader`."""

    transform: Transform
    _built: tuple[Build, BuildOptions] | None = None

    @cached_property
    def loader(self) -> DataLoader:
        """The loader of the latest `build`."""
        build, options = self._latest('loader')
        return options.make_loader(self._batch_transform, self._served(build), options.make_sampler(build))

    @property
    def _batch_transform(self) -> Transform:
        """The transform that says which fields a batch has."""
        return self.transform

    def _datasets(self) -> Iterable[Any]:
        """The datasets that this is or holds."""
        raise NotImplementedError

    def _make_build(self, options: BuildOptions) -> Build:
        """A new build of the data with its edits. It does not replace the one behind `loader`."""
        raise NotImplementedError

    def _token_counts(self, field: RawField) -> list[TokenCounts]:
        return [dataset._rows.token_counts(field) for dataset in self._datasets()]

    def _binding(self, name: str) -> list[Any]:
        return [dataset for dataset in self._datasets() if name in slots_of(dataset.transform)]

    def _class_names(self, field: RawField) -> list[str] | None:
        for corpus in (member.corpus for dataset in self._datasets() for member in dataset._rows.members):
            kind = kind_of(field_named(corpus.transform, field.name)).around(kind_of(field))
            slot = slots_of(corpus.transform)[field.name]
            if names := cast(IdKind, kind).own_classes(partial(corpus.class_names, slot)):
                return names
        return None

    def _rebuild(self, options: BuildOptions) -> None:
        for dataset in self._datasets():
            dataset._rows.promote(dataset.transform.flattened_fields)
        self._built = self._make_build(options), options
        vars(self).pop('loader', None)
        options.compare_ranks(self._batch_transform, self.loader.batch_sampler)

    def _loader_like(self, **changes: Any) -> DataLoader:
        """A new loader of the latest build, with other options for its plans or its device."""
        build, options = self._latest('loader')
        options = replace(options, **changes)
        sampler = options.make_sampler(build)
        options.compare_ranks(self._batch_transform, sampler)
        return options.make_loader(self._batch_transform, self._served(build), sampler)

    def _served(self, build: Build) -> Any:
        """The loader's torch dataset."""
        return build

    def _latest(self, wanted: str) -> tuple[Build, BuildOptions]:
        if self._built is None:
            raise AttributeError(f'A {type(self).__name__} has no {wanted} before build() is called.')
        return self._built

"""`Dataset`: some rows of a corpus, read through a transform, and what builds, slices and writes them."""

from __future__ import annotations

import copy
import os
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import numpy as np
import torch

from bucketdata.arrays.ragged import Array
from bucketdata.building import views
from bucketdata.building.build import Build, LatestBuild, build_rows
from bucketdata.building.numericalizer import Numericalizer
from bucketdata.building.rows import Member, Rows
from bucketdata.cache.layer import Layer
from bucketdata.corpus.arguments import check_transform, warn_of_near_misses
from bucketdata.corpus.caching import CacheOptions
from bucketdata.corpus.opening import open_corpus
from bucketdata.errors import StateError
from bucketdata.fields.raw import RawField
from bucketdata.files.outputs import Output
from bucketdata.files.parts import Parts
from bucketdata.files.paths import local_path
from bucketdata.files.urls import is_url
from bucketdata.loading.buildable import Buildable
from bucketdata.loading.options import BuildOptions
from bucketdata.regrouping.corpus import Regrouped, rows_of, sentences_in
from bucketdata.regrouping.documents import WholeDocuments
from bucketdata.regrouping.predicates import Predicates
from bucketdata.support.checks import overrides, reraise_from_property, whole_number
from bucketdata.support.parallel import Executor, Workers
from bucketdata.support.pickling import DillFallback
from bucketdata.transforms.overlay import Link
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform, slots_of
from bucketdata.writing.merging import merge
from bucketdata.writing.request import Request
from bucketdata.writing.saving import save
from bucketdata.writing.writer import Writer

Method = TypeVar('Method')
_DERIVED = ('sizes', 'buckets', 'loader')


class _UnlessAField:
    """A method that gives way to a field of its name. `Dataset.split(data, ...)` still reaches it."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, dataset: Dataset | None, kind: type) -> Any:
        if dataset is not None and self._method.__name__ in _exposed_names(dataset.transform):
            return dataset.__getattr__(self._method.__name__)
        return self._method.__get__(dataset, kind)


def _unless_a_field(method: Method) -> Method:
    return cast(Method, _UnlessAField(method))


class Dataset(Buildable, DillFallback, torch.utils.data.Dataset[Sentence]):
    """A corpus read through a transform. Make it, build the fields' vocabularies on it, then `build` it.

    Args:
        transform: The file format, with fields bound to its columns, such as `CoNLL(FORM=WORD)`.
        data: A path, folder, glob, URL or open file, a list of those, the sentences themselves, or a dataset to copy.
        cache: Keep the corpus and its ids in mapped shards, which later runs and other ranks reuse.
        binarize: Rebuild the cache even if it is there.
        bin: The cache folder. The default is `.bucketdata` beside the source.
        max_len: At `build`, keep only sentences shorter than this. It counts words, with `bos` and `eos`.
        n_jobs: The size of the process pool. By default, long work uses all the CPUs that this process may.
        executor: Anything with a `concurrent.futures`-style `submit`, in place of the pool.
        allow_pickle: Let the cache hold values that are not plain data. Reading those can run code.
        storage_options: What fsspec needs to open a URL, such as credentials.
        kwargs: Passed to `transform.load`, which ignores those that it does not know.

    `dataset.<name>` gives an active field's raw values, with any predictions: a list or, if cached, a lazy sequence.
    """

    # Whether the rows were chosen by document.
    _by_document = False
    # The datasets whose sentences these rows regroup, and whose writers take their batches.
    _parents: tuple[Dataset, ...] = ()

    def __init__(
        self,
        transform: Transform,
        data: Any,
        cache: bool = False,
        binarize: bool = False,
        bin: str | os.PathLike[str] | None = None,
        max_len: int | None = None,
        *,
        n_jobs: int | None = None,
        executor: Executor | None = None,
        allow_pickle: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        check_transform(transform)
        warn_of_near_misses(kwargs, transform)
        self.transform = transform
        self.cache = bool(cache)
        self.data = data if isinstance(data, str | os.PathLike) else None
        self.max_len = None if max_len in (None, float('inf')) else whole_number('max_len', max_len, 0)
        workers = Workers(None if n_jobs is None else whole_number('n_jobs', n_jobs), executor)
        folder = None if bin is None else local_path(bin, 'The cache folder, bin,')
        caching = CacheOptions(folder, binarize, allow_pickle, self.cache) if cache or binarize else None
        keywords = kwargs if storage_options is None else {**kwargs, 'storage_options': storage_options}
        corpus, opened = open_corpus(transform, data, keywords, caching, workers)
        # An output at the source's protocol is opened with the source's options.
        urls = filter(is_url, data if isinstance(data, list | tuple) else [data]) if storage_options else ()
        self._storage_options = {url.partition('://')[0]: storage_options for url in urls}
        self._start(Rows((Member(corpus, Numericalizer(corpus, opened, workers)),)))

    def __del__(self) -> None:
        if '_rows' in vars(self):
            for member in self._rows.members:
                member.release()

    def __repr__(self) -> str:
        parts = [*(repr(member.corpus.name) for member in self._rows.members), f'n_sentences={len(self)}']
        if self._built is not None:
            build, options = self._built
            n_buckets = min(options.n_buckets, len(np.unique(build.sizes)))
            parts += [f'n_tokens={build.lens.sum()}', f'n_batches={len(self.loader)}', f'n_buckets={n_buckets}']
        if self.cache:
            parts.append('cache=True')
        return f'{type(self).__name__}({", ".join(parts)})'

    def __len__(self) -> int:
        return len(self._current_rows())

    def __getitem__(self, index: Any) -> Any:
        return self.sentences[index]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Sentence]:
        if self._built is not None and not overrides(self, '__getitem__'):
            return self._built[0].__getitems__(indices)
        items = [self[index] for index in indices]
        if self._built is None or not all(isinstance(item, Sentence) for item in items):
            return items
        return self._built[0].__getitems__(indices).replaced_by(items)

    def __iter__(self) -> Iterator[Sentence]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        transform = vars(self).get('transform')
        names = [] if name.startswith('_') or transform is None else _exposed_names(transform)
        if name not in names or name in _DERIVED:
            reraise_from_property(self, name)
            raise AttributeError(f'The dataset has no attribute or active field {name!r}. Its fields are {names}.')
        values = views.RawValues(self._current_rows(), name)
        return values if self.cache else list(values)

    def __setattr__(self, name: str, value: Any) -> None:
        is_column = type(self) is Dataset and '_rows' in vars(self) and name not in {*vars(self), *_DERIVED}
        if is_column and name in slots_of(self.transform):
            warnings.warn(
                f'dataset.{name} = ... only hides that field here, and changes no sentence. '
                f'To edit them, assign to sentence.{name} for each sentence of the dataset.',
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    @property
    def sentences(self) -> Sequence[Sentence]:
        """The sentences, in the order of the corpus or the view. After `build`, only those that `max_len` kept."""
        if self._lender is not None:
            return views.Lazy(len(self), self._lender.__getitem__)
        return views.Lazy(len(self), partial(_give_out, self._current_rows(), self._shown))

    @cached_property
    def sizes(self) -> list[int]:
        """What each sentence takes from a batch's budget, once the dataset is built."""
        sizes: list[int] = self._latest('sizes')[0].sizes.tolist()
        return sizes

    @cached_property
    def buckets(self) -> dict[float, list[int]]:
        """Each bucket's mean size, and its sentences' positions."""
        build, options = self._latest('buckets')
        return {mean: members.tolist() for mean, members in build.buckets(options.n_buckets).items()}

    def build(
        self,
        batch_size: int,
        n_buckets: int = 1,
        shuffle: bool = False,
        distributed: bool = False,
        n_workers: int = 0,
        pin_memory: bool = True,
        chunk_size: int = 1000,
        *,
        even: bool = True,
        seed: int = 1,
        strict: bool = True,
        max_sentences: int | None = None,
        quadratic_length: float | None = None,
        size_by: str | RawField | Sequence[str | RawField] | None = None,
        tokens_by: str | RawField | None = None,
        pad_to_multiple_of: int | None = None,
        packed: bool = False,
        accumulate: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | int | None = None,
        prefetch: int = 2,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> Dataset:
        """Turn the active fields into ids, and make a fresh `loader` at epoch 1. Earlier loaders keep working.

        Args:
            batch_size: The cap on rows × padded length, or on packed tokens. A sentence over it gets its own batch.
            n_buckets: How many groups of like length to batch within.
            shuffle: Draw new batches, in a new order, in every epoch.
            distributed: Take this rank's part. Rank and world size come from the process group or the launcher.
            n_workers: Processes that compose batches. They pay only for costly hooks.
            pin_memory: Use pinned memory for CUDA. On the CPU, batches are pinned only if CUDA is already in use.
            chunk_size: Sentences per task, for fields that run on each sentence. A tokenizer's own threads get more.
            even: Give all ranks equally many steps. With `False`, no sentence is ever repeated.
            seed: With the epoch, decides the shuffling.
            strict: With `False`, `batch_size` is each bucket's average, as in SuPar.
            max_sentences: A cap on rows.
            quadratic_length: Makes a row of padded length L cost L + L² / `quadratic_length`.
            size_by: The field whose ids are counted as size, such as subwords. The default is an encoder, or the words.
                With several fields, the cap holds for each.
            tokens_by: The field whose ids `batch.step_tokens` counts. The default is `batch.lens`.
            pad_to_multiple_of: Round the padded length, or that of a packed batch, up to a multiple, within the cap.
            packed: Lay sentences of all lengths end to end, without padding. `batch.packing` says where each is.
            accumulate: Make each step of the optimizer this many batches. `batch.ends_step` marks its last.
            rank: This process's rank, in place of the one that is found.
            world_size: The number of ranks, in place of the one that is found.
            device: Where batches arrive. The default is the current CUDA device, or else the CPU.
            prefetch: How many batches, or groups of small ones, the thread keeps ready. With 0 there is no thread.
            prefetch_factor: How many batches each worker keeps ready.
            persistent_workers: Keep the workers between passes.
        """
        options = BuildOptions(**{name: value for name, value in locals().items() if name != 'self'}).resolved()
        self._rebuild(options)
        for name in ('sizes', 'buckets'):
            vars(self).pop(name, None)
        self._note_ranks(options)
        self._shown.build = self._latest('loader')[0]
        return self

    @_unless_a_field
    def select(self, indices: Iterable[int] | slice) -> Dataset:
        """Return a view of the sentences at these positions, in that order.

        A view is an unbuilt `Dataset` that shares this one's text, ids, cache and edits, and has its `max_len`.
        """
        return self._view(views.checked_positions(indices, len(self)))

    @_unless_a_field
    def filter(self, keep: Callable[[Sentence], object]) -> Dataset:
        """Return a view of the sentences for which `keep(sentence)` is true."""
        return self._view(np.flatnonzero([bool(keep(sentence)) for sentence in self]))

    @_unless_a_field
    def split(self, fractions: Sequence[float], *, seed: int = 1, by_document: bool = False) -> list[Dataset]:
        """Split the sentences into disjoint views, drawn by `seed` alone. Each view keeps this dataset's order.

        `fractions` sum to 1, or are counts that sum to the length. `by_document` keeps each document in one view,
        and the views' sizes then only approximate `fractions`.
        """
        documents = self._current_rows().document_numbers() if by_document else None
        parts = list(map(self._view, views.split_positions(len(self), fractions, seed, documents)))
        for part in parts:
            part._by_document |= by_document
        return parts

    @_unless_a_field
    def by_predicate(self, frames: str | RawField) -> Dataset:
        """Return a view with a row for each word whose value in the field `frames` is not `_` or empty.

        The field that is bound to `rest` has that predicate's column alone, `[B, L]`. `batch.predicates` is `[B]`, and
        counts words from 0, without any `bos`. What is assigned goes to this dataset, whose writer takes the batches.
        """
        return self._regrouped(Predicates(self._unbuilt_rows(), frames if isinstance(frames, str) else frames.name))

    @_unless_a_field
    def by_document(self) -> Dataset:
        """Return a view with a row for each document, whose sentences lie end to end. Heads and charts are refused.

        `batch.sentence_lens` is `[B, sentences]`, with each sentence's words, and 0 as padding. What is assigned goes
        to this dataset, whose writer takes the batches.
        """
        view = self._regrouped(WholeDocuments(self._unbuilt_rows()))
        view._by_document = True
        return view

    @_unless_a_field
    @staticmethod
    def concat(datasets: Iterable[Dataset]) -> Dataset:
        """Join several datasets or views of one transform, end to end, into one view."""
        datasets = [datasets] if isinstance(datasets, Dataset) else list(datasets)
        if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
            raise TypeError('Dataset.concat takes a list of one or more datasets.')
        if any(dataset.transform is not datasets[0].transform for dataset in datasets):
            raise ValueError('The datasets have different transforms. Make them with one, or use a Mixture.')
        if len(limits := {dataset.max_len or None for dataset in datasets}) > 1:
            raise ValueError(f'The datasets have different values of max_len, {limits}. Set their max_len alike.')
        joined = copy.copy(datasets[0])
        joined.data = None
        joined._parents = tuple(parent for dataset in datasets for parent in dataset._parents)
        joined._by_document = any(dataset._by_document for dataset in datasets)
        joined.cache = any(dataset.cache for dataset in datasets)
        joined._storage_options = dict(ChainMap(*(dataset._storage_options for dataset in datasets)))
        joined._start(Rows.concat([dataset._unbuilt_rows() for dataset in datasets]))
        return joined

    def save(
        self,
        path: Any,
        *,
        storage_options: Mapping[str, Any] | None = None,
        parts: str | os.PathLike[str] | None = None,
        blank: bool = False,
    ) -> None:
        """Write the sentences in order to a path, URL or open file, changing only what was assigned.

        A suffix of `.gz`, `.bz2`, `.xz` or `.zst` compresses. `parts` is the folder that a `writer` left when it
        could not make its file. The predictions are then taken from there. For `Text`, `path` may be a dict by key.

        `blank` leaves no gold labels for a scorer to find: all becomes `_` but the words, the model's inputs and its
        predictions. Comments, ranges and `SpaceAfter` stay.
        """
        request = self._request(self._output(path, storage_options), bool(blank))
        if parts is None:
            save(request)
        else:
            merge(request, Parts(parts, self._options_for(parts, storage_options)))

    def writer(self, path: Any, *, storage_options: Mapping[str, Any] | None = None, blank: bool = False) -> Writer:
        """Open a writer of predictions: a context manager whose `write(batch)` takes any rank's batches in any order.

        Every rank of the latest `build` or pipeline must enter it. On leaving, there is one file, as from `save`.
        """
        return Writer(self._request(self._output(path, storage_options), bool(blank)), *self._ranks)

    def verify(self) -> None:
        """Read every cached byte that this dataset uses, and raise `CacheError` if one has changed."""
        if not (layers := self._layers()):
            raise StateError('This dataset has no cache to verify. Pass cache=True.')
        for layer in layers:
            layer.verify()

    def _start(self, rows: Rows) -> None:
        """Be an unbuilt dataset of these rows."""
        self._rows = rows
        self._built = None
        self._ranks = 0, 1
        self._shown = LatestBuild()
        # In the copy that serves a subclass's loader, the build whose batches lend the sentences.
        self._lender: Build | None = None

    def _datasets(self) -> list[Dataset]:
        return [self]

    def _layers(self) -> list[Layer]:
        caches = [member.numericalizer.cache for member in self._rows.members]
        return [layer for cache in caches if cache is not None for layer in cache.store.layers]

    def _n_edits(self) -> int:
        return sum(member.corpus.n_edits() for member in self._rows.members)

    def _serve(self, build: Build, options: BuildOptions) -> None:
        """Note that a pipeline serves this, so that `writer` knows its rank and `batch.indices` are positions here."""
        self._note_ranks(options)
        if self._built is None or not np.array_equal(self._built[0].is_kept, build.is_kept):
            self._built = build, options
            self._shown.build = build
            for name in _DERIVED:
                vars(self).pop(name, None)

    def _warn_if_bypassed(self) -> None:
        if overrides(self, '__getitem__'):
            warnings.warn(
                f"A Mixture or a Pipeline reads a dataset's rows itself, so {type(self).__name__}.__getitem__ has no "
                'effect there. Assign the changes to the sentences, or make them in a SentenceOp.',
                stacklevel=2,
            )

    def _current_rows(self) -> Rows:
        return self._rows if self._built is None else self._built[0].rows

    def _unbuilt_rows(self) -> Rows:
        return Rows(self._rows.members, self._current_rows().index)

    def _view(self, positions: Array) -> Dataset:
        view = copy.copy(self)
        view._start(self._unbuilt_rows().select(positions))
        view._shown.build = self._shown.build
        return view

    def _regrouped(self, corpus: Regrouped) -> Dataset:
        if taken := corpus.batched.keys() & slots_of(self.transform).keys():
            raise ValueError(f'The batches of this view have their own {min(taken)!r}. Give that field another name.')
        view = copy.copy(self)
        view._start(rows_of(corpus, self._rows))
        view._parents = (self,)
        return view

    def _note_ranks(self, options: BuildOptions) -> None:
        for dataset in (self, *self._parents):
            dataset._ranks = options.rank or 0, options.world_size or 1

    def _request(self, output: Output, blank: bool) -> Request:
        sentences = sentences_in(self._rows)
        rows, served = (self._rows, self._current_rows()) if sentences is None else (sentences, sentences)
        return Request(rows, served, output, blank, self._by_document)

    def _output(self, path: Any, storage_options: Mapping[str, Any] | None) -> Output:
        if isinstance(path, Mapping) and path:
            by_key = {key: self._output(each, storage_options) for key, each in path.items()}
            if len({id(each.file) if each.file else each.name for each in by_key.values()}) < len(by_key):
                raise ValueError(f'Each key needs a file of its own, got {[each.name for each in by_key.values()]}.')
            output = copy.copy(list(by_key.values())[-1])
            output.by_key = by_key
            return output
        return Output(path, self._options_for(path, storage_options) if is_url(path) else storage_options)

    def _options_for(self, path: Any, given: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        if not is_url(path):
            return None
        return self._storage_options.get(path.partition('://')[0]) if given is None else given

    def _make_build(self, options: BuildOptions) -> Build:
        return build_rows(
            self.transform, self._rows, self.max_len, options.shaping, options.tokens_by, options.chunk_size
        )

    def _served(self, build: Build) -> Any:
        if not overrides(self, '__getitem__'):
            return build
        # A copy, which later builds leave alone, and whose sentences are those of batches.
        served = copy.copy(self)
        served._lender = build
        return served


def _give_out(rows: Rows, shown: LatestBuild, position: int) -> Sentence:
    """Any batch's loan of the sentence ends, so what is assigned to it is an edit."""
    sentence = rows.sentence(position, shown)
    link = cast(Link, sentence.fields)
    link.overlay.take_back(link.row)
    return sentence


def _exposed_names(transform: Transform) -> list[str]:
    """Those of the active fields, and of the appended ones."""
    appended = [name for name in transform.fields if name in slots_of(transform) and name not in type(transform).fields]
    return [field.name for field in transform.flattened_fields] + appended

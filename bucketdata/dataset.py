"""`Dataset`, which wires a corpus, its fields, a sampler and a loader together."""

from __future__ import annotations

import copy
import difflib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch

from bucketdata import writing
from bucketdata.cache.workers import Executor, Workers
from bucketdata.checks import whole_number
from bucketdata.columns.arrays import Array
from bucketdata.corpora.load_inputs import keywords_of
from bucketdata.corpora.numericalizer import Numericalizer
from bucketdata.corpora.opening import open_corpus
from bucketdata.corpora.storage import Storage
from bucketdata.errors import StateError
from bucketdata.fields.field import Field
from bucketdata.fields.hooks import overrides
from bucketdata.formats.sentence import OWN_ATTRIBUTES, Sentence
from bucketdata.formats.transform import Transform
from bucketdata.loading.loader import DataLoader
from bucketdata.loading.options import BuildOptions
from bucketdata.loading.table import CorpusTable
from bucketdata.plain import PlainCodec
from bucketdata.portable import Portable
from bucketdata.sampling.planner import Planner
from bucketdata.sampling.sampler import Sampler

_OWN_KEYWORDS = ('cache', 'binarize', 'bin', 'max_len', 'n_jobs', 'executor', 'allow_pickle')
_BUILT = ('sizes', 'buckets', 'loader')
_ROWS_PER_READ = 4096


class Dataset(Portable, torch.utils.data.Dataset[Sentence]):
    """A corpus read through a transform. Make it, build the fields' vocabularies on it, then `build` it.

    Args:
        data: A path, folder or glob, a list of those, or the sentences themselves.
        cache: Keep the corpus and its ids in mapped shards, which later runs and other ranks reuse.
        binarize: Rebuild the cache even if it is there.
        bin: The cache folder. The default is `.bucketdata` beside the source.
        max_len: At `build`, keep only sentences shorter than this, counting `bos` and `eos`.
        n_jobs: The size of the process pool. By default, long work uses all the CPUs that this process may.
        executor: Anything with a `concurrent.futures`-style `submit`, in place of the pool.
        allow_pickle: Let the cache hold values that are not plain data. Reading those can run code.
        kwargs: Passed to `transform.load`, which ignores those that it does not know.

    `dataset.<name>` gives an active field's raw values, with any predictions: a list or, if cached, a lazy sequence.
    """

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
        **kwargs: Any,
    ) -> None:
        _check_transform(transform)
        _warn_of_near_misses(kwargs, transform)
        self.transform, self.cache = transform, bool(cache)
        self.data = data if isinstance(data, str | os.PathLike) else None
        self.max_len = None if max_len in (None, float('inf')) else whole_number('max_len', max_len, 0)
        workers = Workers(None if n_jobs is None else whole_number('n_jobs', n_jobs), executor)
        make_storage = partial(Storage, bin=bin, rebuild=binarize, codec=PlainCodec(allow_pickle), workers=workers)
        self._corpus, storage = open_corpus(
            transform, data, kwargs, make_storage if cache or binarize else None, not cache, workers.size
        )
        self._numericalizer = Numericalizer(self._corpus, storage, workers)
        self._table: CorpusTable | None = None
        self._options: BuildOptions | None = None
        self._rank, self._world_size = 0, 1

    def __repr__(self) -> str:
        parts = [repr(self._corpus.name), f'n_sentences={len(self)}']
        if self._table is not None:
            n_buckets = len(self.loader._own_sampler('repr')._planner.means)
            parts += [f'n_tokens={self._table.lens.sum()}', f'n_batches={len(self.loader)}', f'n_buckets={n_buckets}']
        return f'{type(self).__name__}({", ".join(parts + ["cache=True"] * self.cache)})'

    def __len__(self) -> int:
        return len(self._corpus if self._table is None else self._table)

    def __getitem__(self, index: Any) -> Any:
        return self.sentences[index]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Sentence]:
        if self._table is None or overrides(self, '__getitem__'):
            return [self[index] for index in indices]
        return self._table.__getitems__(indices)

    def __iter__(self) -> Iterator[Sentence]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in _BUILT:
            raise AttributeError(f'A dataset has no {name} before build() is called.')
        transform = vars(self).get('transform')
        if name.startswith('_') or transform is None:
            raise AttributeError(name)
        names = [field.name for field in transform.flattened_fields]
        names += [
            slot for slot in transform.fields if slot in transform._slots() and slot not in type(transform).fields
        ]
        if name not in names:
            raise AttributeError(f'The dataset has no attribute or active field {name!r}. Its fields are {names}.')
        values = _Lazy(len(self), partial(_attribute, self.sentences, name), partial(self._raw_values, name))
        return values if self.cache else list(values)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _BUILT}

    @property
    def sentences(self) -> Sequence[Sentence]:
        """In corpus order. After `build`, those that `max_len` kept."""
        return _Lazy(len(self), (self._corpus if self._table is None else self._table).sentence)

    @cached_property
    def sizes(self) -> list[int]:
        """What each sentence takes from a batch's budget."""
        sizes: list[int] = self._built()[0].sizes.tolist()
        return sizes

    @cached_property
    def buckets(self) -> dict[float, list[int]]:
        """Each bucket's mean size, and its sentences' positions."""
        table, options = self._built()
        return {mean: members.tolist() for mean, members in options.buckets(table).items()}

    @cached_property
    def loader(self) -> DataLoader:
        """The loader of the latest `build`."""
        table, options = self._built()
        # A subclass that has its own `__getitem__` is served sentence by sentence.
        own: dict[str, Any] = {'dataset': copy.copy(self)} if overrides(self, '__getitem__') else {}
        return options.make_loader(table, self._make_sampler(table, options), **own)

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
        size_by: str | Field | None = None,
        pad_to_multiple_of: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | int | None = None,
        prefetch: int = 2,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> Dataset:
        """Numericalise the active fields, and make a fresh `loader` at epoch 1. Earlier loaders keep working.

        Args:
            batch_size: The cap on rows × padded length. A sentence over it gets a batch of its own.
            n_buckets: How many groups of like length to batch within.
            shuffle: Draw new batches, in a new order, in every epoch.
            distributed: Take this rank's part. Rank and world size come from the process group or the launcher.
            n_workers: Processes that compose batches. They pay only for costly hooks.
            pin_memory: Use pinned memory, where there is CUDA.
            chunk_size: Sentences per task, for fields that run on each sentence.
            even: Give all ranks equally many steps. With `False`, no sentence is ever repeated.
            seed: With the epoch, decides the shuffling.
            strict: With `False`, `batch_size` is each bucket's average, as in SuPar.
            max_sentences: A cap on rows.
            quadratic_length: Makes a row of padded length L cost L + L² / `quadratic_length`.
            size_by: The field whose ids are counted as size, such as subwords.
            pad_to_multiple_of: Round the padded length up to a multiple of this, within the cap.
            rank: This process's rank, in place of the one that is found.
            world_size: The number of ranks, in place of the one that is found.
            device: Where batches arrive. The default is the current CUDA device, or else the CPU.
            prefetch: How many batches the thread keeps ready. With 0 there is no thread.
            prefetch_factor: How many batches each worker keeps ready.
            persistent_workers: Keep the workers between passes.
        """
        options = BuildOptions(**{name: value for name, value in locals().items() if name != 'self'}).resolved()
        self._table, self._options = self._make_table(options), options
        self._serve(self._table, options)
        for name in _BUILT:
            vars(self).pop(name, None)
        options.compare_ranks(self._table, self.loader._own_sampler('build'))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the corpus in source order, changing only what was assigned. `.gz`, `.bz2` and `.xz` compress."""
        writing.save(self._corpus, writing.destination(path))

    def writer(self, path: str | os.PathLike[str]) -> writing.Writer:
        """A context manager whose `write(batch)` takes predictions in any order, from any rank.

        Every rank of the latest `build` or pipeline must enter it. On leaving, there is one file in source order.
        """
        return writing.Writer(self._corpus, writing.destination(path), len(self), self._rank, self._world_size)

    def verify(self) -> None:
        """Read every cached byte that this dataset uses, and raise `CacheError` if one has changed."""
        storage = self._numericalizer.storage
        if storage is None:
            raise StateError('This dataset has no cache to verify. Pass cache=True.')
        for layer in storage.layers.values():
            layer.verify()

    def _make_table(self, options: BuildOptions) -> CorpusTable:
        return CorpusTable(
            self._numericalizer, self.max_len, options.size_by, options.pad_to_multiple_of, options.chunk_size
        )

    def _serve(self, table: CorpusTable, options: BuildOptions) -> None:
        """Note who is serving this dataset, so that `writer` knows its rank and `batch.indices` are positions here."""
        self._rank, self._world_size = options.rank or 0, options.world_size or 1
        if self._table is None:
            self._table, self._options = table, options

    def _make_sampler(self, table: CorpusTable, options: BuildOptions, kept: Array | None = None) -> Sampler:
        return options.make_sampler(Planner(options.buckets(table, kept), table.sizes, table.lens, table.checksum))

    def _built(self) -> tuple[CorpusTable, BuildOptions]:
        if self._table is None or self._options is None:
            raise AttributeError('not built')  # `__getattr__` gives the message.
        return self._table, self._options

    def _frequent_tokens(self, field: Field, min_freq: int) -> list[Any]:
        return self._numericalizer.frequent_tokens(field, min_freq)

    def _raw_values(self, name: str) -> Iterator[Any]:
        corpus = self._corpus
        if len(self) < len(corpus):
            return (getattr(sentence, name) for sentence in self.sentences)
        starts = range(0, len(corpus), _ROWS_PER_READ)
        return chain.from_iterable(corpus.values(name, at, min(at + _ROWS_PER_READ, len(corpus))) for at in starts)


class _Lazy(Sequence[Any]):
    """A sequence whose items are made when they are asked for. `read_all` may give them faster in bulk."""

    def __init__(
        self, length: int, read: Callable[[int], Any], read_all: Callable[[], Iterator[Any]] | None = None
    ) -> None:
        self._positions, self._read, self._read_all = range(length), read, read_all

    def __repr__(self) -> str:
        return f'<sequence of {len(self)}>'

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._read, self._positions[index]))
        if not -len(self) <= index < len(self):
            raise IndexError(f'Index {index} is out of range for {len(self)} sentences.')
        return self._read(self._positions[index])

    def __iter__(self) -> Iterator[Any]:
        return self._read_all() if self._read_all else map(self._read, self._positions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Lazy | list) and list(self) == list(other)


def _attribute(sentences: Sequence[Sentence], name: str, index: int) -> Any:
    return getattr(sentences[index], name)


def _check_transform(transform: Transform) -> None:
    if not isinstance(transform, Transform):
        raise TypeError(f'The first argument must be a Transform, such as CoNLL(FORM=...); got {transform!r}.')
    if reserved := [name for name in transform._slots() if name in (*OWN_ATTRIBUTES, 'maps', *dir(Sentence))]:
        raise ValueError(f'A field cannot be called {reserved[0]!r}, which every Sentence has. Choose another name.')
    if repeated := [name for name, n in Counter(field.name for field in transform._all_fields()).items() if n > 1]:
        raise ValueError(
            f'More than one field is called {repeated[0]!r}. Give each its own name; they may share a vocab.'
        )


def _warn_of_near_misses(keywords: Iterable[str], transform: Transform) -> None:
    known = [*_OWN_KEYWORDS, *keywords_of(transform)[0]] if keywords else []
    for keyword in keywords:
        if keyword not in known and (close := difflib.get_close_matches(keyword, known, 1, cutoff=0.8)):
            warnings.warn(f'Dataset does not know {keyword}=. Did you mean {close[0]}=?', stacklevel=3)

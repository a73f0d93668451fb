"""`Field`: how one sentence's raw value becomes a tensor, and a list of those a batch.

The methods here define the result. A field's kind reaches the same result faster, unless one of them is overridden.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import compress, repeat
from numbers import Real
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.ragged import INT64, Array
from bucketdata.arrays.strings import Strings
from bucketdata.errors import StateError
from bucketdata.fields.counting import token_counts
from bucketdata.fields.id_kind import no_vocab_error
from bucketdata.fields.raw import RawField
from bucketdata.fields.vocab import Unspelled, Vocab, default_id, unspelled_of
from bucketdata.support.checks import read_numbers
from bucketdata.support.fingerprint import PartlyKeyed

Special = str | float | None
_unseen: ContextVar[Counter[Any] | None] = ContextVar('unseen', default=None)


@contextmanager
def tally_unseen() -> Iterator[Counter[Any]]:
    """Count the tokens that should have had an id and have none, however deep in a user's hook they do so."""
    tally: Counter[Any] = Counter()
    token = _unseen.set(tally)
    try:
        yield tally
    finally:
        _unseen.reset(token)


class GivesKnownPieces(Sized):
    """A tokenizer that has an id for each piece that it gives."""

    def split_words(self, words: Sequence[str]) -> list[list[str]]:
        raise NotImplementedError

    def _splits_in_bulk(self) -> bool:
        """Whether `split_words` gives what calling this for each word would."""
        raise NotImplementedError

    def _piece_limit(self) -> int:
        """The longest row that the tokenizer says its model takes."""
        raise NotImplementedError


class Field(RawField, PartlyKeyed):
    """Turns a column into an id for each token, by `fn`, `tokenize`, `lower`, the vocabulary, then `bos` and `eos`.

    Args:
        name: What batches and sentences call this field, as in `batch.fields[name]`.
        pad: The token that fills short rows.
        unk: The token that stands for any that the vocabulary lacks.
        bos: A token to put before each sentence, such as a parser's root.
        eos: A token to put after each sentence.
        lower: Make the tokens lower case.
        use_vocab: With `False`, the values must be numbers, and a special that is a number is used as given. A cell may
            then be one number, which gives `[B]`, and a whole cell may spell its numbers, as in CSV.
        tokenize: A function from a whole sentence to its tokens.
        fn: A function from a sentence's raw value to another. It runs first.
        cache_key: Stands for your code where the cache cannot read it or should not try it. Change it with that code.

    `vocab` and `embed` exist once they are built or assigned.

    >>> tags = Field('tags', bos='<bos>')
    >>> tags.vocab = Vocab({'NOUN': 1, 'VERB': 1}, specials=tags.specials)
    >>> next(tags.transform([['VERB', 'NOUN']]))
    tensor([0, 2, 1])
    """

    vocab: Any
    embed: torch.Tensor | None

    def __init__(
        self,
        name: str,
        pad: Special = None,
        unk: Special = None,
        bos: Special = None,
        eos: Special = None,
        lower: bool = False,
        use_vocab: bool = True,
        tokenize: Callable[[Any], Any] | None = None,
        fn: Callable[[Any], Any] | None = None,
        *,
        cache_key: str | None = None,
    ) -> None:
        super().__init__(name, fn)
        self.pad = pad
        self.unk = unk
        self.bos = bos
        self.eos = eos
        self.lower = lower
        self.use_vocab = use_vocab
        self.tokenize = tokenize
        if cache_key is not None or not hasattr(type(self), 'cache_key'):
            self.cache_key = cache_key
        self.specials = list(dict.fromkeys(token for token in (pad, unk, bos, eos) if token is not None))
        if use_vocab and (negative := [token for token in self.specials if isinstance(token, Real) and token < 0]):
            warnings.warn(
                f'Field {name!r} has a vocabulary, so {negative[0]} is a token, and its id is '
                f'{self.specials.index(negative[0])}. To use it as given, pass use_vocab=False.',
                stacklevel=2,
            )

    @property
    def pad_index(self) -> int:
        """The id of `pad`, or 0 without one."""
        return self._special_index(self.pad)

    @property
    def unk_index(self) -> int:
        """The id of `unk`, or 0 without one."""
        return self._special_index(self.unk)

    @property
    def bos_index(self) -> int:
        """The id of `bos`, or 0 without one."""
        return self._special_index(self.bos)

    @property
    def eos_index(self) -> int:
        """The id of `eos`, or 0 without one."""
        return self._special_index(self.eos)

    @property
    def device(self) -> str:
        """The device on which an overridden `compose` may put its tensors. In a loader's worker it is the CPU."""
        return 'cuda' if torch.utils.data.get_worker_info() is None and torch.cuda.is_available() else 'cpu'

    def preprocess(self, sequence: Any) -> Any:
        sequence = super().preprocess(sequence)
        if self.tokenize is not None:
            sequence = self.tokenize(sequence)
        return self._lowered(sequence) if self.lower else sequence

    def build(
        self,
        data: Any,
        min_freq: int = 1,
        embed: Any = None,
        norm: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> Field:
        """Make the vocabulary from a dataset, a `Mixture`, or a list or dict of those, unless there is one already.

        `min_freq` applies to each dataset alone. The tokens of an `Embedding` are appended, and its vectors become
        `self.embed`, passed through `norm`.
        """
        if getattr(self, 'vocab', None) is not None:
            return self
        vars(self).pop('vocab', None)
        vocab = Vocab({}, specials=self.specials, unk_index=self.unk_index)
        for number, (tokens, counts) in enumerate(token_counts(data, self)):
            is_frequent = counts.astype(np.int64) >= min_freq
            if number == 0 and isinstance(tokens, Strings):
                vocab = Vocab._of_sorted(tokens.select(np.flatnonzero(is_frequent)), self.specials, self.unk_index)
            else:
                vocab.update(compress(tokens, is_frequent.tolist()))
            if number == 0:
                vocab.n_init = len(vocab)
        matrix = None if embed is None else self._embed(vocab, embed)
        self.vocab = vocab
        self.embed = matrix if matrix is None or norm is None else norm(matrix)
        return self

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        for sequence in sequences:
            tokens = self.preprocess(sequence)
            if not self.use_vocab and isinstance(tokens := read_numbers(tokens), Real):
                yield torch.from_numpy(single_number(self, tokens))
                continue
            ids = ids_of(self, tokens if isinstance(tokens, torch.Tensor | np.ndarray) else list(tokens))
            yield torch.from_numpy(between_ends(self, ids))

    def compose(self, batch: Iterable[Any]) -> Any:
        """Pad every axis on the right with `pad_index`. The `Batch` moves the result to its device."""
        tensors = [
            value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device='cpu') for value in batch
        ]
        if not tensors:
            return torch.zeros((0, 0), dtype=torch.long, device='cpu')
        # An empty tensor has neither the axes nor the type of the others.
        filled = [tensor for tensor in tensors if tensor.numel()] or tensors[:1]
        shapes = [tensor.shape for tensor in tensors if tensor.dim() == filled[0].dim()]
        dtype = next((tensor.dtype for tensor in filled if tensor.is_floating_point()), filled[0].dtype)
        if numeric_specials(self) and not dtype.is_floating_point:
            dtype = torch.int64 if dtype_with_specials(self, INT64).kind == 'i' else torch.float32
        padded = filled[0].new_full((len(tensors), *map(max, zip(*shapes, strict=True))), self.pad_index, dtype=dtype)
        for row, tensor in enumerate(tensors):
            if tensor.numel():
                padded[row][tuple(slice(side) for side in tensor.shape)] = tensor
        return padded

    def _special_index(self, token: Any) -> int:
        if token is None:
            return 0
        if not self.use_vocab and isinstance(token, Real):
            return np.asarray(token).item()  # type: ignore[no-any-return]
        if not hasattr(self, 'vocab'):
            return self.specials.index(token)
        if token in self.vocab:
            return int(self.vocab._id_of(token) if isinstance(self.vocab, Vocab) else self.vocab[token])
        raise StateError(f'The vocabulary of field {self.name!r} lacks its special token {token!r}. Add it.')

    def _lowered(self, tokens: Iterable[Any]) -> list[Any]:
        return list(map(str.lower, tokens))

    def _spellings(self, tokens: Any) -> Any:
        """The tokens as the vocabulary has them."""
        return tokens

    def _pretrained_tokens(self, tokens: list[str]) -> list[Any]:
        return list(self.preprocess(tokens))

    def _embed(self, vocab: Vocab, embed: Any) -> torch.Tensor:
        originals = list(embed.tokens)
        tokens = self._pretrained_tokens(list(originals))
        if len(tokens) != len(originals):
            raise ValueError(f'Field {self.name!r} made {len(tokens)} tokens of {len(originals)} pretrained ones.')
        rows: dict[Any, int] = {}
        for row, (token, original) in enumerate(zip(tokens, originals, strict=True)):
            # Where `lower` merges spellings, the one that it leaves alone wins, or else the first.
            if token == original or token not in rows:
                rows[token] = row
        if embed.unk is not None and self.unk is not None:
            rows = {token: row for token, row in rows.items() if row != embed.unk_index} | {self.unk: embed.unk_index}
        vocab.update(rows)
        matrix = torch.zeros(len(vocab), embed.dim, device='cpu')
        vectors = torch.as_tensor(embed.vectors, device='cpu')
        matrix[[vocab.stoi[token] for token in rows]] = vectors[list(rows.values())].float()
        return matrix


def require_vocab(field: Field) -> None:
    if field.use_vocab and not hasattr(field, 'vocab'):
        raise no_vocab_error(field)


def ids_of(field: Field, tokens: Any, counts: Array | None = None) -> Array:
    """Look tokens up, or take them as numbers. Each stands for `counts` occurrences."""
    if not field.use_vocab:
        return numbers_of(list(tokens) if isinstance(tokens, Strings) else tokens)
    require_vocab(field)
    if (
        isinstance(tokens, Strings)
        and (unspelled := unspelled_of(field.vocab))
        and type(field)._spellings is Field._spellings
    ):
        return _ids_in_table(field, unspelled, tokens, counts)
    tokens = field._spellings(tokens.tolist() if hasattr(tokens, 'tolist') else tokens)
    ids = field.vocab.stoi if type(field.vocab) is Vocab else field.vocab
    if isinstance(ids, dict):
        default = default_id(ids)
        found = map(ids.get, tokens, repeat(field.unk_index if default is None else default))
    else:
        found = map(ids.__getitem__, tokens)
    tally = _unseen.get()
    has_models_ids = isinstance(field.tokenize, GivesKnownPieces) and type(field.vocab) is not Vocab
    if tally is not None and (field.unk is None or has_models_ids):
        for position, token in enumerate(tokens):
            # -100 among a LabelField's labels is meant as it is.
            if token not in ids and not (type(token) is int and token == field.unk_index < 0):
                tally[token] += 1 if counts is None else int(counts[position])
    return np.fromiter(found, np.int64, len(tokens))


def _ids_in_table(field: Field, vocab: Unspelled, tokens: Strings, counts: Array | None) -> Array:
    """What `ids_of` gives, without a Python string for any token that is known."""
    ids = vocab.ids_of(tokens)
    unknown = np.flatnonzero(ids < 0)
    tally = _unseen.get()
    if tally is not None and field.unk is None:
        for position, token in zip(unknown.tolist(), tokens.select(unknown), strict=True):
            tally[token] += 1 if counts is None else int(counts[position])
    ids[unknown] = vocab.unk_index
    return ids


def numbers_of(values: Any) -> Array:
    numbers: Array = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.array(values)
    if numbers.dtype.kind in 'ufO' and (huge := _beyond_int64(values if numbers.dtype.kind != 'u' else numbers)):
        raise ValueError(f'{huge} does not fit a 64-bit tensor. Reduce such numbers with fn=, as by % 2**63')
    if numbers.dtype.kind not in 'biuf':
        raise ValueError(f'use_vocab=False needs numbers, found {numbers.ravel()[:3].tolist()}. Convert them with fn=')
    if numbers.dtype.kind in 'iu' or (not numbers.size and isinstance(values, list)):
        return numbers.astype(np.int64)
    return numbers.astype(np.float32) if numbers.dtype.kind == 'f' and isinstance(values, list) else numbers


def single_number(field: Field, number: Any) -> Array:
    if field.bos is not None or field.eos is not None:
        raise ValueError(f'{number!r} is one number for the whole sentence, which has no place for a bos or an eos')
    return numbers_of([number]).reshape(())


def _beyond_int64(values: Any) -> int | None:
    """The first such whole number. NumPy would wrap it around, or make it a float."""
    if isinstance(values, list | tuple):
        return None if set(map(type, values)) == {float} else next(filter(None, map(_beyond_int64, values)), None)
    largest = int(values.max(initial=0)) if getattr(values, 'dtype', None) == np.uint64 else values
    return largest if type(largest) is int and not -(2**63) <= largest < 2**63 else None


def numeric_specials(field: Field) -> list[Any]:
    """The specials that are used as given."""
    specials = () if field.use_vocab else (field.pad, field.unk, field.bos, field.eos)
    return [token for token in specials if isinstance(token, Real)]


def dtype_with_specials(field: Field, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype`, or a wider type if the numeric specials need one."""
    if dtype.kind == 'f' or not (numbers := numeric_specials(field)):
        return dtype
    return np.dtype(np.int64 if all(float(number).is_integer() for number in numbers) else np.float32)


def between_ends(field: Field, ids: Array) -> Array:
    """Add `bos` and `eos` along the first axis."""
    if field.bos is None and field.eos is None:
        return ids
    shape = (1, *ids.shape[1:])
    dtype = dtype_with_specials(field, INT64 if ids.dtype == bool else ids.dtype)
    before = [np.full(shape, field.bos_index, dtype)] if field.bos is not None else []
    after = [np.full(shape, field.eos_index, dtype)] if field.eos is not None else []
    return np.concatenate([*before, ids, *after], dtype=dtype)

"""The mapping between tokens and ids."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.strings import Strings


def _forgetting_digest(change: Callable[..., Any]) -> Any:
    def changed(ids: _Ids, /, *args: Any, **kwargs: Any) -> Any:
        ids._digest = None
        return change(ids, *args, **kwargs)

    return changed


class _Ids(dict[Any, int]):
    """Unlike a `defaultdict`, it does not remember the unknown tokens that were looked up."""

    # A slot, so that `vars` lacks it. It holds a digest of the entries, until any of them changes.
    __slots__ = ('__dict__', '__weakref__', '_digest')
    _digest: str | None
    unk_index = 0

    __setitem__ = _forgetting_digest(dict.__setitem__)
    __delitem__ = _forgetting_digest(dict.__delitem__)
    __ior__ = _forgetting_digest(dict.__ior__)
    clear = _forgetting_digest(dict.clear)
    pop = _forgetting_digest(dict.pop)
    popitem = _forgetting_digest(dict.popitem)
    setdefault = _forgetting_digest(dict.setdefault)
    update = _forgetting_digest(dict.update)

    def __missing__(self, token: Any) -> int:
        return self.unk_index

    def __getstate__(self) -> dict[str, Any] | None:
        return vars(self) or None

    def digest(self, make: Callable[[_Ids], str | None]) -> str | None:
        if getattr(self, '_digest', None) is None:
            self._digest = make(self)
        return self._digest


class Unspelled(NamedTuple):
    """A vocabulary whose `tokens`, which follow the `specials`, are not Python strings yet."""

    specials: tuple[Any, ...]
    tokens: Strings
    unk_index: int

    def ids_of(self, wanted: Strings) -> Array:
        """The id of each, or -1."""
        # A special that is no string is none of those.
        named = {token: number for number, token in enumerate(self.specials) if isinstance(token, str)}
        ids = np.array([*named.values()], np.int64), np.arange(len(self.tokens)) + len(self.specials), [-1]
        return np.concatenate(ids)[Strings.concat([Strings.of(named), self.tokens]).places_of(wanted)]


class _HasAttributes:
    """Has the real `__dict__` of a `Vocab`."""


class Vocab(_HasAttributes):
    """Maps tokens to ids and back: the specials, then those seen at least `min_freq` times, in code point order.

    >>> vocab = Vocab({'b': 2, 'a': 2, 'c': 1}, min_freq=2, specials=['<pad>', '<unk>'], unk_index=1)
    >>> vocab[['a', 'b', 'c']], vocab[2]
    ([2, 3, 1], 'a')

    `itos` lists the tokens by id, `stoi` maps each to its id, and `n_init` is the size before any `update`.
    """

    itos: list[Any]
    stoi: _Ids
    # This stands for `itos` and `stoi` until either is used. A run whose ids are cached often needs neither.
    _unspelled: Unspelled | None = None

    def __init__(
        self, counter: Mapping[Any, int], min_freq: int = 1, specials: Iterable[Any] = (), unk_index: int = 0
    ) -> None:
        self.specials = list(dict.fromkeys(specials))
        self.itos = list(self.specials)
        self.stoi = _Ids(zip(self.itos, range(len(self.itos)), strict=True))
        self.unk_index = unk_index
        self.update([token for token, count in counter.items() if count >= min_freq])
        self.n_init = len(self)

    @classmethod
    def _of_sorted(cls, tokens: Strings, specials: Iterable[Any], unk_index: int) -> Vocab:
        vocab = cls.__new__(cls)
        vocab.specials = list(dict.fromkeys(specials))
        vocab._unspelled = Unspelled(tuple(vocab.specials), tokens.without(vocab.specials), unk_index)
        vocab.n_init = len(vocab)
        return vocab

    @property
    def __dict__(self) -> dict[str, Any]:
        """`vars`, pickles and copies always find `itos` and `stoi`."""
        self._spell_out()
        return super().__dict__

    @__dict__.setter
    def __dict__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        super().__dict__.clear()
        super().__dict__.update(attributes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    if not TYPE_CHECKING:  # Or any attribute would pass for one that exists.

        def __getattr__(self, name: str) -> Any:
            if name in ('itos', 'stoi'):
                self._spell_out()
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ('itos', 'stoi'):
            self._spell_out()
        super().__setattr__(name, value)

    @property
    def unk_index(self) -> int:
        """The id of every token that is not in the vocabulary."""
        # A plain dict may have been put in the place of `stoi`, and has none.
        return cast(int, default_id(self._unspelled or self.stoi))

    @unk_index.setter
    def unk_index(self, index: int) -> None:
        self.stoi.unk_index = index

    def __repr__(self) -> str:
        return f'Vocab({len(self)} tokens, specials={self.specials})'

    def __len__(self) -> int:
        unspelled = self._unspelled
        return len(self.itos) if unspelled is None else len(unspelled.specials) + len(unspelled.tokens)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.itos)

    def __contains__(self, token: object) -> bool:
        return (self._unspelled is not None and token in self._unspelled.specials) or token in self.stoi

    def __getitem__(self, key: Any) -> Any:
        """A token's id or an id's token; for a list or tensor, a list of them."""
        if isinstance(key, str):
            return self.stoi[key]
        if hasattr(key, 'tolist'):
            key = key.tolist()
        return [self[item] for item in key] if isinstance(key, Iterable) else self.itos[key]

    def items(self) -> ItemsView[Any, int]:
        """Return the pairs of token and id."""
        return self.stoi.items()

    def update(self, tokens: Iterable[Any]) -> Vocab:
        """Append the tokens that are new, sorted."""
        known = self.stoi
        new = sorted(token for token in dict.fromkeys(tokens) if token not in known)
        known.update(zip(new, range(len(self.itos), len(self.itos) + len(new)), strict=True))
        self.itos += new
        return self

    def _id_of(self, token: Any) -> int:
        """Unlike indexing, this takes a number for a token."""
        unspelled = self._unspelled
        if unspelled is not None and token in unspelled.specials:
            return unspelled.specials.index(token)
        return self.stoi[token]

    def _spell_out(self) -> None:
        if (unspelled := self._unspelled) is not None:
            itos = [*unspelled.specials, *unspelled.tokens]
            stoi = _Ids(zip(itos, range(len(itos)), strict=True))
            stoi.unk_index = unspelled.unk_index
            super().__dict__.update(itos=itos, stoi=stoi)
            super().__dict__.pop('_unspelled', None)


def unspelled_of(vocab: Any) -> Unspelled | None:
    return vocab._unspelled if type(vocab) is Vocab else None


def vocab_state(vocab: Any) -> dict[str, Any]:
    """A `Vocab`, or a tokenizer's mapping from token to id, as plain data."""
    if isinstance(vocab, Vocab):
        sizes = {'n_specials': len(vocab.specials), 'n_init': vocab.n_init}
        state = {'itos': list(vocab.itos), 'unk_index': vocab.unk_index, **sizes}
        # `stoi` may have been changed by hand, as to give two tokens one id.
        follows_itos = vocab.stoi == dict(zip(vocab.itos, range(len(vocab.itos)), strict=True))
        return state if follows_itos else {**state, 'stoi': dict(vocab.stoi)}
    return {'stoi': {token: int(index) for token, index in vocab.items()}, 'unk_index': default_id(vocab)}


def vocab_from_state(state: Mapping[str, Any]) -> Any:
    if 'itos' not in state:
        return dict(state['stoi']) if state['unk_index'] is None else id_mapping(state['stoi'], state['unk_index'])
    vocab = Vocab({}, specials=state['itos'], unk_index=state['unk_index'])
    vocab.specials = vocab.itos[: state['n_specials']]
    vocab.n_init = state['n_init']
    if 'stoi' in state:
        vocab.itos = list(state['itos'])
        vocab.stoi.clear()
        vocab.stoi.update(state['stoi'])
    return vocab


def id_mapping(ids: Mapping[str, int], unk_index: int) -> dict[str, int]:
    """A dict that gives `unk_index` for an unknown token."""
    mapping = _Ids(ids)
    mapping.unk_index = unk_index
    return mapping


def default_id(vocab: Any) -> int | None:
    """The id that a vocabulary of any kind gives an unknown token, if it has one."""
    factory = getattr(vocab, 'default_factory', None)
    return int(factory()) if factory else getattr(vocab, 'unk_index', None)

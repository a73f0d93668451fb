"""Subword tokenizers from the `transformers` package."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any

from bucketdata.checks import import_extra, reraise_from_property
from bucketdata.fields.field import GivesKnownPieces
from bucketdata.fields.subword import SubwordField
from bucketdata.fields.vocab import id_mapping
from bucketdata.fingerprint import fingerprint

_WORDS_PER_CALL = 1000


class TransformerTokenizer(GivesKnownPieces):
    """Splits a word as a pretrained model's tokenizer splits it in pre-split text. Needs the `transformers` extra.

    `name` is a model's name or folder, and `kwargs` go to `AutoTokenizer.from_pretrained`. Attributes that this
    lacks, such as `padding_side`, are those of the wrapped `tokenizer`.
    """

    def __init__(self, name: str, **kwargs: Any) -> None:
        load = import_extra('transformers', 'transformers').AutoTokenizer.from_pretrained
        self.name = str(name)
        self.tokenizer = load(name, **kwargs)
        backend = getattr(self.tokenizer, 'backend_tokenizer', None)
        if backend is None or 'ByteLevel' in repr(backend.pre_tokenizer):
            # A byte-level tokenizer marks a word's start by the space before it.
            self.tokenizer = load(name, **{'add_prefix_space': True, **kwargs})
        self.unk: str = self.tokenizer.unk_token or self.tokenizer.eos_token
        self.pad: str = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.bos: str | None = self.tokenizer.cls_token or self.tokenizer.bos_token
        self.eos: str | None = self.tokenizer.sep_token or self.tokenizer.eos_token

    def __repr__(self) -> str:
        return f'TransformerTokenizer({self.name!r})'

    def __len__(self) -> int:
        return len(self.tokenizer)

    def __call__(self, word: str) -> list[str]:
        return self.split_words([word])[0]

    def __getattr__(self, name: str) -> Any:
        reraise_from_property(self, name)
        if name.startswith('_') or 'tokenizer' not in vars(self):
            raise AttributeError(f'TransformerTokenizer has no attribute {name!r}.')
        return getattr(self.tokenizer, name)

    @property
    def vocab_size(self) -> int:
        """The number of pieces, with the added ones."""
        return len(self)

    @property
    def tokens(self) -> list[str]:
        """The pieces, by id."""
        ids = self.vocab
        return sorted(ids, key=ids.__getitem__)

    @property
    def vocab(self) -> dict[str, int]:
        """The model's ids, to assign to a field's `vocab`. It is one dict, which gains any tokens that are added."""
        known: dict[str, int] | None = vars(self).get('vocab')
        if known is None:
            ids = self.tokenizer.get_vocab()
            known = vars(self)['vocab'] = id_mapping(dict(sorted(ids.items(), key=lambda item: item[1])), ids[self.unk])
        known.update({token: index for token, index in self.tokenizer.get_added_vocab().items() if token not in known})
        return known

    @vocab.setter
    def vocab(self, ids: dict[str, int]) -> None:
        vars(self)['vocab'] = ids

    @property
    def cache_key(self) -> str:
        """A digest of the tokenizer's rules, since a name may come to mean other files."""
        self._catch_up()
        backend = getattr(self.tokenizer, 'backend_tokenizer', None)
        if backend is None:
            rules = [type(self.tokenizer).__name__, self.tokenizer.get_vocab(), self.tokenizer.init_kwargs]
        else:
            rules = [json.loads(backend.to_str()) | {'padding': None, 'truncation': None}]
        own = {name: value for name, value in vars(self).items() if name not in ('name', 'tokenizer', 'vocab')}
        settings = fingerprint(MappingProxyType(own), lenient=True)  # In order, as format 1 keys have them.
        described = [*rules, settings, getattr(self.tokenizer, 'split_special_tokens', False)]
        return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()

    def field(self, name: str, *, fix_len: int = 0) -> SubwordField:
        """A `SubwordField` with this tokenizer's specials and ids."""
        field = SubwordField(name, self.pad, self.unk, self.bos, self.eos, tokenize=self, fix_len=fix_len)
        field.vocab = self.vocab
        return field

    def decode(self, ids: Any) -> str:
        """The text of some ids, without the special ones."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def extend(self, data: Iterable[str], length: int = 32000) -> 'TransformerTokenizer':
        """Learn up to `length` pieces from these texts, and add those that are new, in the order of their spelling."""
        learned = self.tokenizer.train_new_from_iterator(data, length).get_vocab()
        self.tokenizer.add_tokens(sorted(learned.keys() - self.tokenizer.get_vocab().keys()))
        self._catch_up()
        return self

    def split_words(self, words: Sequence[str]) -> list[list[str]]:
        """Each word's pieces. A word that the tokenizer erases, such as a zero-width space, becomes `unk`."""
        pieces = self._split(words)
        if not all(map(vars(self).get('vocab', ()).__contains__, chain.from_iterable(pieces))):
            self._catch_up()
        return pieces

    def _catch_up(self) -> None:
        """Give the fields that hold our vocabulary the tokens that were added since."""
        if 'vocab' in vars(self):
            _ = self.vocab

    def _split(self, words: Sequence[str]) -> list[list[str]]:
        if not getattr(self.tokenizer, 'is_fast', False):
            return [self.tokenizer.tokenize(word) or [self.unk] for word in words]
        pieces: list[list[str]] = [[] for _ in words]
        starts = range(0, len(words), _WORDS_PER_CALL)
        # Many words to a sequence, because each sequence costs far more than a word.
        sequences = [list(words[start : start + _WORDS_PER_CALL]) for start in starts]
        if sequences:
            encoded = self.tokenizer(sequences, is_split_into_words=True, add_special_tokens=False, verbose=False)
            for start, encoding in zip(starts, encoded.encodings, strict=True):
                tokens = self.tokenizer.backend_tokenizer.id_to_token
                for word, index in zip(encoding.word_ids, encoding.ids, strict=True):
                    pieces[start + word].append(tokens(index))
        return [word or [self.unk] for word in pieces]

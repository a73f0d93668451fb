"""Subword tokenizers from the `transformers` package."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, groupby, pairwise
from operator import itemgetter
from types import MappingProxyType
from typing import Any

import numpy as np

from bucketdata.arrays.windows import Frame, Windows
from bucketdata.fields.encoder.field import EncoderField
from bucketdata.fields.encoder.rules import digest_of, digest_of_rules
from bucketdata.fields.encoder.spaced import SpacedEncoderField, split_unmarked
from bucketdata.fields.field import GivesKnownPieces
from bucketdata.fields.subword import SubwordField
from bucketdata.fields.vocab import id_mapping
from bucketdata.support.checks import import_extra, reraise_from_property, whole_number
from bucketdata.support.fingerprint import fingerprint

_WORDS_PER_CALL = 1000
_NO_LIMIT = 1 << 30
_INPUTS = ('input_ids', 'token_type_ids', 'attention_mask')
# Their positions start after the pad token's id.
_OFFSET_POSITIONS = ('roberta', 'camembert', 'longformer', 'mpnet')


class TransformerTokenizer(GivesKnownPieces):
    """Splits a word as a pretrained model's tokenizer splits it in pre-split text. Needs the `transformers` extra.

    `name` is a tokenizer of that package, or a model's name or folder for `AutoTokenizer.from_pretrained`, which also
    gets the `kwargs`. Attributes that this lacks, such as `padding_side`, are those of the wrapped `tokenizer`.
    """

    # A byte-level tokenizer marks a word's start by the space before it. The user's own object is not changed for that.
    _word_prefix = ''

    def __init__(self, name: Any, **kwargs: Any) -> None:
        transformers = import_extra('transformers', 'transformers')
        if isinstance(name, str | os.PathLike):
            load = transformers.AutoTokenizer.from_pretrained
            self.name = str(name)
            self.tokenizer = load(name, **kwargs)
            if not hasattr(self.tokenizer, 'backend_tokenizer') or _is_byte_level(self.tokenizer):
                self.tokenizer = load(name, **{'add_prefix_space': True, **kwargs})
        elif isinstance(name, transformers.PreTrainedTokenizerBase) and not kwargs:
            self.name = name.name_or_path
            self.tokenizer = name
            if _is_byte_level(name) and name.tokenize('a') != name.tokenize(' a'):
                self._word_prefix = ' '
        else:
            raise TypeError(
                f"Give a model's name or folder, or a transformers tokenizer without options; got {name!r}."
            )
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
            known = vars(self)['vocab'] = id_mapping(dict(sorted(ids.items(), key=itemgetter(1))), ids.get(self.unk, 0))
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
        own = {name: value for name, value in vars(self).items() if name not in ('name', 'tokenizer', 'vocab')}
        attributes = fingerprint(MappingProxyType(own), lenient=True)  # In order, as format 1 keys have them.
        settings = attributes, getattr(self.tokenizer, 'split_special_tokens', False)
        if backend is not None:
            return digest_of_rules(self.tokenizer, settings)
        return digest_of(
            type(self.tokenizer).__name__, self.tokenizer.get_vocab(), self.tokenizer.init_kwargs, *settings
        )

    def field(self, name: str, *, fix_len: int = 0) -> SubwordField:
        """Make a `SubwordField` with this tokenizer's specials and ids."""
        field = SubwordField(name, self.pad, self.unk, self.bos, self.eos, tokenize=self, fix_len=fix_len)
        field.vocab = self.vocab
        return field

    def encoder(
        self,
        name: str,
        *,
        max_pieces: int | None = None,
        stride: int | None = None,
        context: int = 0,
        root: bool = False,
        spaces: bool = False,
    ) -> EncoderField:
        """Make a field whose batches are `Encoding` objects. It takes a list of words, or a string as running text.

        Args:
            max_pieces: The longest row, with the specials. The default is the model's limit. A longer sentence is cut
                between words into windows.
            stride: About how many pieces two windows share. The default is a quarter of a row, and at most 128.
            context: Add up to this many pieces of the sentence's document on each side, as far as a row has room.
            root: Make the model's first special token word 0.
            spaces: In CoNLL-U, give no start mark to a word after `SpaceAfter=No`, or inside a multiword token.
        """
        frame = self._frame()
        limit = self._piece_limit()
        max_pieces = limit if max_pieces is None else whole_number('max_pieces', max_pieces)
        room = max_pieces - len(frame.before) - len(frame.after)
        specials = (*frame.before, *frame.after)
        stride = min(128, max_pieces // 4, max(room - 1, 0)) if stride is None else whole_number('stride', stride, 0)
        if room <= stride:
            raise ValueError(
                f'max_pieces={max_pieces} leaves no room for a word beside {len(specials)} special token(s) and '
                f'stride={stride}. Raise max_pieces, or lower stride.'
            )
        if root and not specials:
            raise ValueError(f'{self.name} adds no special token that could be the root. Leave root out.')
        if max_pieces > limit:
            warnings.warn(f'max_pieces={max_pieces} is over the limit of {self.name}, {limit}.', stacklevel=2)
        windows = Windows(frame, max_pieces, stride, whole_number('context', context, 0), bool(root))
        first_special = self.tokenizer.convert_ids_to_tokens(specials[0]) if root else None
        if spaces and (not hasattr(self.tokenizer, 'backend_tokenizer') or split_unmarked(self, ['a']) == [self('a')]):
            raise ValueError(
                f'{self.name} has no mark for the start of a word that could be left off. Leave spaces out.'
            )
        field = (SpacedEncoderField if spaces else EncoderField)(name, self, windows, self.unk, first_special)
        field.vocab = self.vocab
        return field

    def split_text(self, text: str) -> list[list[str]]:
        """Split running text into words, as the tokenizer sees them, and each word into its pieces."""
        encoded = self.tokenizer(text, add_special_tokens=False, verbose=False)
        pieces = self.tokenizer.convert_ids_to_tokens(encoded['input_ids'])
        if not all(map(vars(self).get('vocab', ()).__contains__, pieces)):
            self._catch_up()
        words = encoded.word_ids() if encoded.is_fast else range(len(pieces))
        groups = groupby(zip(words, pieces, strict=True), lambda pair: pair[0])
        return [[piece for _, piece in group] for _, group in groups] or [[self.unk]]

    def decode(self, ids: Any) -> str:
        """Turn ids into text, without the special ones."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def extend(self, data: Iterable[str], length: int = 32000) -> 'TransformerTokenizer':
        """Learn up to `length` pieces from these texts, and add those that are new, in the order of their spelling."""
        learned = self.tokenizer.train_new_from_iterator(data, length).get_vocab()
        self.tokenizer.add_tokens(sorted(learned.keys() - self.tokenizer.get_vocab().keys()))
        self._catch_up()
        return self

    def split_words(self, words: Sequence[str]) -> list[list[str]]:
        """Split each word into pieces. One that the tokenizer erases, such as a zero-width space, becomes `unk`."""
        if self._word_prefix:
            added = self.tokenizer.get_added_vocab()
            words = [word if word in added else self._word_prefix + word for word in words]
        pieces = self._split(words)
        if not all(map(vars(self).get('vocab', ()).__contains__, chain.from_iterable(pieces))):
            self._catch_up()
        return pieces

    def _splits_in_bulk(self) -> bool:
        return type(self) is TransformerTokenizer

    def _piece_limit(self) -> int:
        return int(min(self.tokenizer.model_max_length, _positions_of(self.name), _NO_LIMIT))

    def _frame(self) -> Frame:
        """Found by encoding one word, since a tokenizer need not add the specials that it has."""
        options = {'return_special_tokens_mask': True, 'return_token_type_ids': True}
        sample = self.tokenizer('a', **options)
        names = self.tokenizer('a').keys()
        ids = sample['input_ids']
        types = sample['token_type_ids']
        is_special = sample['special_tokens_mask']
        start = is_special.index(0)
        stop = len(ids) - is_special[::-1].index(0)
        return Frame(
            before=tuple(ids[:start]),
            after=tuple(ids[stop:]),
            pad=self.vocab.get(self.pad, 0),
            pads_left=self.tokenizer.padding_side == 'left',
            inputs=tuple(name for name in _INPUTS if name in names),
            types=(*types[: start + 1], *types[stop:]),
            pad_type=self.tokenizer.pad_token_type_id,
        )

    def _catch_up(self) -> None:
        """Give the fields that hold our vocabulary the tokens that were added since."""
        if 'vocab' in vars(self):
            _ = self.vocab

    def _split(self, words: Sequence[str]) -> list[list[str]]:
        if not getattr(self.tokenizer, 'is_fast', False):
            return [self.tokenizer.tokenize(word) or [self.unk] for word in words]
        # Many words to a sequence, because each sequence costs far more than a word.
        sequences = [list(words[start : start + _WORDS_PER_CALL]) for start in range(0, len(words), _WORDS_PER_CALL)]
        if not sequences:
            return []
        encoded = self.tokenizer(sequences, is_split_into_words=True, add_special_tokens=False, verbose=False)
        pieces: list[list[str]] = []
        for sequence, encoding in zip(sequences, encoded.encodings, strict=True):
            tokens = list(map(self.tokenizer.backend_tokenizer.id_to_token, encoding.ids))
            bounds = np.searchsorted(encoding.word_ids, np.arange(len(sequence) + 1)).tolist()
            pieces += [tokens[start:stop] or [self.unk] for start, stop in pairwise(bounds)]
        return pieces


@cache
def _positions_of(name: str) -> int:
    """A tokenizer's own limit is often unset. Its model's config was fetched with it, if there is one."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        config = sys.modules['transformers'].AutoConfig.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
        offset = config.pad_token_id + 1 if any(kind in config.model_type for kind in _OFFSET_POSITIONS) else 0
        return int(config.max_position_embeddings - offset) if config.max_position_embeddings > 0 else _NO_LIMIT
    return _NO_LIMIT


def _is_byte_level(tokenizer: Any) -> bool:
    return 'ByteLevel' in repr(getattr(getattr(tokenizer, 'backend_tokenizer', None), 'pre_tokenizer', None))

"""Subword tokenizers from the `transformers` package."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, groupby, pairwise
from operator import itemgetter
from types import MappingProxyType
from typing import Any

import numpy as np

from bucketdata.arrays.windows import Frame, Windows
from bucketdata.fields.encoder.doubts import NO_LIMIT
from bucketdata.fields.encoder.encoded import Encoded, Form
from bucketdata.fields.encoder.field import EncoderField
from bucketdata.fields.encoder.options import check_options, field_class
from bucketdata.fields.encoder.rules import digest_of, digest_of_rules
from bucketdata.fields.encoder.running_text import only_calls_backend, tokenized
from bucketdata.fields.encoder.spaced import split_unmarked
from bucketdata.fields.field import GivesKnownPieces
from bucketdata.fields.subword import SubwordField
from bucketdata.fields.vocab import id_mapping
from bucketdata.support.checks import import_extra, overrides, reraise_from_property, whole_number
from bucketdata.support.fingerprint import fingerprint

_WORDS_PER_CALL = 1000
_INPUTS = ('input_ids', 'token_type_ids', 'attention_mask')
# The models whose positions start after the pad token's id.
_OFFSET_POSITIONS = ('roberta', 'camembert', 'longformer', 'mpnet')


class TransformerTokenizer(GivesKnownPieces):
    """Wraps a pretrained model's tokenizer, and makes the fields that use it. Needs the `transformers` extra.

    `name` is a tokenizer of that package, or a model's name or folder for `AutoTokenizer.from_pretrained`, which also
    gets the `kwargs`. Called with a word, this returns the pieces that the word has in text that is already split into
    words. Attributes that it lacks, such as `padding_side`, are those of the wrapped `tokenizer`.
    """

    # A byte-level tokenizer knows a word's start by the space before it, so the words of a list are given one.
    _word_prefix = ''

    def __init__(self, name: Any, **kwargs: Any) -> None:
        transformers = import_extra('transformers', 'transformers')
        if isinstance(name, str | os.PathLike):
            self.name = str(name)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **kwargs)
        elif isinstance(name, transformers.PreTrainedTokenizerBase) and not kwargs:
            self.name = name.name_or_path
            self.tokenizer = name
        else:
            raise TypeError(
                f"Give a model's name or folder, or a transformers tokenizer without options; got {name!r}."
            )
        if kwargs.get('add_prefix_space') is not False and _needs_word_prefix(self.tokenizer):
            self._word_prefix = ' '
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
        for token, index in self.tokenizer.get_added_vocab().items():
            if token not in known:
                known[token] = index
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
        truncate: bool = False,
        after: str | int | None = None,
        fn: Callable[[Any], Any] | None = None,
        predict: str | None = None,
        mask_rate: float | None = None,
    ) -> EncoderField:
        """Make a field whose batches are `Encoding` objects.

        A cell is a string of running text, a list of words, or a list of ready ids, which get no specials.

        Args:
            max_pieces: The longest row, with the specials. The default is the model's limit. A longer sentence is cut
                between words into windows.
            stride: About how many pieces two windows share. The default is a quarter of a row, and at most 128.
            context: Add up to this many pieces of the sentence's document on each side, as far as a row has room.
            root: Count the model's first special token as word 0, for a parser's root.
            spaces: In CoNLL-U, give no start mark to a word after `SpaceAfter=No`, or inside a multiword token.
            truncate: Cut a long sentence to one row, and make no windows. A pair loses pieces of its longer text.
            after: A column whose text comes first in each row, which makes the two a pair.
            fn: A function from a sentence's cell to its text, words or ids.
            predict: Make `labels` of the pieces: `'next'` for a causal model, `'assistant'` for a chat, `'masked'` for
                a masked language model, or `'decoder'` for the target of an encoder-decoder. With the first two,
                `after` is a prompt, which gets no labels.
            mask_rate: The share of pieces that `predict='masked'` chooses. The default is 0.15.
        """
        check_options(truncate, after, stride, context, fn)
        field_type = field_class(predict, mask_rate, spaces=spaces, root=root, context=context)
        frame = field_type._frame(self, has_lead=after is not None)
        limit = self._piece_limit()
        max_pieces = limit if max_pieces is None else whole_number('max_pieces', max_pieces)
        specials = frame.specials
        room = max_pieces - len(specials)
        stride = 0 if truncate else stride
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
        if spaces and not self._marks_words():
            raise ValueError(
                f'{self.name} has no mark for the start of a word that could be left off. Leave spaces out.'
            )
        field = field_type(name, self, windows, self.unk, first_special)
        field.vocab = self.vocab
        field.fn = fn
        if truncate:
            field.truncate = self.tokenizer.truncation_side
        if after is not None:
            field.after = after
        if mask_rate is not None:
            vars(field)['mask_rate'] = float(mask_rate)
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
        return int(min(self.tokenizer.model_max_length, _positions_of(self.name), NO_LIMIT))

    def _is_parallel(self) -> bool:
        """Whether the tokenizer spreads one call's texts over its own threads, and runs no code of the user's."""
        is_allowed = os.environ.get('TOKENIZERS_PARALLELISM', '').lower() not in ('false', '0')
        return is_allowed and self._splits_in_bulk() and only_calls_backend(self.tokenizer)

    def _marks_words(self) -> bool:
        """Whether a word's first piece shows that a space came before it."""
        return hasattr(self.tokenizer, 'backend_tokenizer') and split_unmarked(self, ['a']) != [self('a')]

    def _keeps_spaces(self) -> bool:
        """Whether several spaces give other pieces than one."""
        return bool(self.tokenizer.tokenize('a   a') != self.tokenizer.tokenize('a a'))

    def _markers(self) -> set[str]:
        """The specials that frame a row or pad it. `unk` is not among them, since any text may give it."""
        return {token for token in (self.pad, self.bos, self.eos) if token is not None and token != self.unk}

    def _encode_texts(self, texts: list[str]) -> Iterable[Encoded]:
        if not overrides(self, 'split_text'):
            return tokenized(self.tokenizer, texts)
        split = (self.split_text(text) for text in texts)
        ids = self.tokenizer.convert_tokens_to_ids
        return [
            Encoded(np.array(ids(list(chain(*words))), np.int64), np.array(list(map(len, words)), np.int64), Form.TEXT)
            for words in split
        ]

    def _frame(self, is_pair: bool, keyword: str = 'text') -> Frame:
        """The specials around a text or a pair. A sample is encoded, since a tokenizer need not add all that it has."""
        texts = dict.fromkeys((keyword, 'text_pair') if is_pair else (keyword,), 'a')
        sample = self.tokenizer(**texts, return_special_tokens_mask=True, return_token_type_ids=True)
        names = self.tokenizer(**texts).keys()
        ids = sample['input_ids']
        types = sample['token_type_ids']
        own = [place for place, is_special in enumerate(sample['special_tokens_mask']) if not is_special]
        start = own[0]
        stop = own[-1] + 1
        between = slice(own[len(own) // 2 - 1] + 1, own[len(own) // 2]) if is_pair else slice(0)
        return Frame(
            before=tuple(ids[:start]),
            after=tuple(ids[stop:]),
            pad=self.vocab.get(self.pad, 0),
            pads_left=self.tokenizer.padding_side == 'left',
            inputs=tuple(name for name in _INPUTS if name in names),
            types=(*types[:start], *types[stop - 1 :]),
            pad_type=self.tokenizer.pad_token_type_id,
            between=tuple(ids[between]),
            lead_types=(types[start], *types[between]) if is_pair else (),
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
    """The most pieces that the model takes, by its config, if that is at hand. A tokenizer's limit is often unset."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        config = sys.modules['transformers'].AutoConfig.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
        offset = config.pad_token_id + 1 if any(each in config.model_type for each in _OFFSET_POSITIONS) else 0
        return int(config.max_position_embeddings - offset) if config.max_position_embeddings > 0 else NO_LIMIT
    return NO_LIMIT


def _needs_word_prefix(tokenizer: Any) -> bool:
    if hasattr(tokenizer, 'backend_tokenizer'):
        is_byte_level = 'ByteLevel' in repr(tokenizer.backend_tokenizer.pre_tokenizer)
    else:
        is_byte_level = hasattr(tokenizer, 'byte_encoder')
    return is_byte_level and bool(tokenizer.tokenize('a') != tokenizer.tokenize(' a'))

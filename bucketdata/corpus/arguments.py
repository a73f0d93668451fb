"""Checks on the transform and the keywords that a `Dataset` is given."""

from __future__ import annotations

import difflib
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from bucketdata.corpus.keywords import keywords_of
from bucketdata.fields.kind import SPACES, kind_of
from bucketdata.support.checks import overrides
from bucketdata.transforms.chunk_transform import ChunkTransform
from bucketdata.transforms.sentence import OWN_ATTRIBUTES, Sentence
from bucketdata.transforms.transform import Transform, all_fields, require_own_fields, slots_of

_OWN_KEYWORDS = ('cache', 'binarize', 'bin', 'max_len', 'n_jobs', 'executor', 'allow_pickle', 'storage_options')
# Those of some built-in format that no trainer is likely to pass on for another purpose.
_READER_OPTIONS = (
    'comments',
    'delimiter',
    'empty_nodes',
    'header',
    'implicit',
    'quoting',
    'ragged',
    'records',
    'sentence_by',
    'sep',
    'split_at',
    'tokenizer',
)


def check_transform(transform: Transform) -> None:
    if not isinstance(transform, Transform):
        kind = f'{type(transform).__module__}.{type(transform).__qualname__}'
        raise TypeError(f"The first argument must be bucketdata's Transform, such as CoNLL(FORM=...); got a {kind}.")
    require_own_fields(transform)
    if reserved := [name for name in slots_of(transform) if name in (*OWN_ATTRIBUTES, 'maps', *dir(Sentence))]:
        raise ValueError(f'A field cannot be called {reserved[0]!r}, which every Sentence has. Choose another name.')
    if SPACES not in transform.fields and any(SPACES in kind_of(field).reads for field in all_fields(transform)):
        raise ValueError(
            'spaces=True reads SpaceAfter, so its field must be given to CoNLL(...) when that is made. '
            'For any other format, leave it out, or give the encoder the text as one string.'
        )
    if repeated := [name for name, n in Counter(field.name for field in all_fields(transform)).items() if n > 1]:
        raise ValueError(
            f'More than one field is called {repeated[0]!r}. Give each its own name; they may share a vocab.'
        )


def warn_of_near_misses(keywords: Mapping[str, Any], transform: Transform) -> None:
    read, reads_any = keywords_of(transform) if keywords else (set(), False)
    known = [*_OWN_KEYWORDS, *read]
    name = type(transform).__name__
    has_own_load = overrides(transform, 'load')
    bypassed = transform._reader_options() if isinstance(transform, ChunkTransform) and not reads_any else ()
    for keyword in (each for each in keywords if each not in known):
        is_given = keyword in _READER_OPTIONS and bool(keywords[keyword]) != (keyword == 'quoting')
        if is_given and not has_own_load:
            warnings.warn(f'{name} has no option {keyword}=, so it has no effect.', stacklevel=3)
        elif is_given and keyword in bypassed:
            remedy = 'Pass lists of tokens as data' if keyword == 'tokenizer' else 'Pass it on to super().load'
            warnings.warn(f'{name}.load does not read {keyword}=, so it has no effect. {remedy}.', stacklevel=3)
        elif close := difflib.get_close_matches(keyword, known, 1, cutoff=0.8):
            warnings.warn(f'Dataset does not know {keyword}=. Did you mean {close[0]}=?', stacklevel=3)

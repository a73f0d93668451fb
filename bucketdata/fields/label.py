"""The field of classes to predict."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import compress, dropwhile
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.interned import MergedColumn
from bucketdata.arrays.ragged import Array, Shard
from bucketdata.arrays.taken import Taken
from bucketdata.errors import FormatError
from bucketdata.fields.counting import Countable, TokenCounts, datasets_in, sorted_counts, summed, token_counts
from bucketdata.fields.encoder.encoding import IGNORED
from bucketdata.fields.field import Field, ids_of, require_vocab
from bucketdata.fields.kind import Beside, GetCells, has_length, kind_for
from bucketdata.fields.placing import Placed, Placing, place_tokens
from bucketdata.fields.tokens import TokensKind, holds_integers
from bucketdata.fields.vocab import Vocab
from bucketdata.support.checks import shorten
from bucketdata.support.tagged_json import TaggedJSON

logger = logging.getLogger(__name__)

USE_ALL_LABELS = 'Make it with all the labels, or build a new one on a list of all the data.'


class LabelField(Field):
    """Turns a column into classes to predict: `[B, words]` for labels of tokens, or `[B]` for those of sentences.

    It has no specials. Padding and unknown labels are -100, which a loss ignores. Where the classes have names, a whole
    number in the data is taken for a class's id.

    Args:
        labels: The classes in the order of their ids, or a Hugging Face `ClassLabel`. Without it, `build` takes the
            names of the column's `ClassLabel`, or else sorts the labels that it finds.
        ignore: A label that stands for none, such as `'_'`, or a list of them. It is no class, and becomes -100.
        multiple: A cell lists any number of labels of its sentence. A batch is then `[B, classes]` of floats, with 1
            for each of those labels and 0 for the rest.

    >>> tags = LabelField('tags', ['O', 'B'])
    >>> next(tags.transform([['B', 'O']]))
    tensor([1, 0])
    >>> tags.decode([[1, 0, 0]], [2])
    [['B', 'O']]
    """

    _ignored: tuple[Any, ...] = ()
    _is_multiple = False

    def __init__(
        self, name: str, labels: Any = None, *, fn: Any = None, ignore: Any = None, multiple: bool = False
    ) -> None:
        super().__init__(name, fn=fn)
        # Only where they are set, since a field's attributes are part of a cache's key.
        if multiple:
            self._is_multiple = True
        if ignore is not None:
            self._ignored = tuple(sorted(ignore, key=repr)) if isinstance(ignore, list | tuple | Set) else (ignore,)
        if not all(type(label) in (str, int) for label in self._ignored):
            raise TypeError(f"ignore takes a label, such as '_', or a list of them; got {ignore!r}.")
        if labels is not None:
            feature = getattr(labels, 'feature', labels)
            self.vocab = vocab_of(getattr(feature, 'names', feature))
            if both := [label for label in self._ignored if label in self.labels]:
                raise ValueError(f'{both[0]!r} is among the labels, and is also to be ignored. Leave it out of one.')

    @property
    def pad_index(self) -> int:
        """The id of padding: -100."""
        return IGNORED

    @property
    def unk_index(self) -> int:
        """The id of a label that is not among the classes: -100."""
        return IGNORED

    @property
    def labels(self) -> list[Any]:
        """The classes, by id."""
        require_vocab(self)
        return list(self.vocab)

    @property
    def id2label(self) -> dict[int, str]:
        """Each id's class, for a model's config."""
        return dict(enumerate(map(str, self.labels)))

    @property
    def label2id(self) -> dict[str, int]:
        """Each class's id, for a model's config."""
        return {label: index for index, label in self.id2label.items()}

    def build(self, data: Any, min_freq: int = 1, embed: Any = None, norm: Any = None) -> LabelField:
        """Find the classes in a dataset, a `Mixture`, or a list or dict of those, unless there are some already.

        `min_freq` applies to the counts of all the datasets together. One that lacks this field is passed over.
        """
        if embed is not None or norm is not None:
            raise ValueError('A LabelField has no vectors. Leave out embed and norm.')
        if getattr(self, 'vocab', None) is None:
            data = _datasets_with(self.name, data) or data
            found = (each._class_names(self) for each in datasets_in(data) if isinstance(each, Countable))
            names = next(filter(None, found), None)
            totals = summed(token_counts(data, self) if names is None else ())
            del totals[IGNORED]
            self.vocab = vocab_of(names or sorted(label for label, count in totals.items() if count >= min_freq))
            scores = list(filter(_is_score, self.labels))
            if scores and 2 * len(scores) >= len(self.labels):
                logger.warning(
                    f'Field {self.name!r} makes {len(self.labels)} classes of numbers such as {scores[0]!r}. If they '
                    f'are scores, use Field({self.name!r}, use_vocab=False). If they are classes, pass them as labels.'
                )
        return self

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        for sequence in sequences:
            if self._is_multiple:
                vector = torch.zeros(len(self.labels), device='cpu')
                yield vector.index_fill_(0, torch.from_numpy(self._ids_of_set(sequence)), 1)
                continue
            value = self.preprocess(sequence)
            ids = torch.from_numpy(ids_of(self, _listed(value)))
            yield ids if _is_sequence(value) else ids[0]

    def decode(self, ids: Any, lens: Any = None) -> list[Any]:
        """Turn ids back into labels. `[B]` gives a label for each sentence, and `[B, words]` a list for each.

        Each list is cut to its length in `lens` or, without that, loses the -100 at its end. Any other -100 becomes
        `None`. With `multiple`, this takes `[B, classes]` of truth values, such as `logits > 0`, and gives a list of
        labels for each sentence.
        """
        if self._is_multiple:
            return self._decoded_sets(torch.as_tensor(ids))
        labels = {**dict(enumerate(self.labels)), IGNORED: None}
        rows: list[Any] = (
            ids.tolist() if hasattr(ids, 'tolist') else [_listed(row) if _is_sequence(row) else int(row) for row in ids]
        )
        try:
            if not rows or not isinstance(rows[0], list):
                if lens is not None and len(lens) != len(rows):
                    raise ValueError(
                        f'There are {len(rows)} ids for {len(lens)} sentences. '
                        'If they are packed, decode batch.packing.unpack(ids).'
                    )
                return [labels[index] for index in rows]
            if lens is None:
                return [[labels[index] for index in dropwhile(lambda n: n == IGNORED, row[::-1])][::-1] for row in rows]
            pairs = list(zip(rows, _listed(lens), strict=True))
            if any(len(row) < length for row, length in pairs):
                raise ValueError('lens exceeds the ids. If it counts a root or a bos, subtract that.')
            return [[labels[index] for index in row[:length]] for row, length in pairs]
        except (KeyError, TypeError) as error:
            raise ValueError(
                f'decode takes ids below {len(labels) - 1}, as [B] or [B, words]; found {error}. '
                'For scores, take argmax(-1).'
            ) from None

    def _decoded_sets(self, chosen: torch.Tensor) -> list[list[Any]]:
        labels = self.labels
        if chosen.shape[1:] != (len(labels),) or not ((chosen == 0) | (chosen == 1)).all():
            raise ValueError(
                f'decode takes truth values as [B, {len(labels)}], such as logits > 0; got {chosen.dtype} of shape '
                f'{list(chosen.shape)}.'
            )
        return [list(compress(labels, row)) for row in chosen.tolist()]

    def _label_set(self, cell: Any) -> list[Any]:
        value = self.preprocess(cell)
        labels = _listed(sorted(value, key=repr) if isinstance(value, Set) else value)
        is_collection = _is_sequence(value) or isinstance(value, Set)
        if not is_collection or not all(isinstance(each, str | int) for each in labels):
            raise ValueError(
                f'multiple=True takes a list of labels, and this is {shorten(repr(value))}. Make one with fn=, such as '
                "lambda cell: cell.split('|') if cell else []"
            )
        if len(set(labels)) < len(labels) and set(labels) <= {0, 1}:
            raise ValueError(
                f'{shorten(repr(value))} looks like a vector with an entry for each class. Serve it as it is, with '
                'Field(name, use_vocab=False), and a fn that makes floats of it'
            )
        return labels

    def _ids_of_set(self, cell: Any) -> Array:
        ids = ids_of(self, self._label_set(cell))
        return ids.compress(ids != IGNORED)

    def _spellings(self, tokens: Any) -> Any:
        tokens = self._as_names(tokens)
        return [IGNORED if token in self._ignored else token for token in tokens] if self._ignored else tokens

    def _as_names(self, tokens: Any) -> Any:
        """Whole numbers that are ids of named classes become those names."""
        if not any(type(token) is int for token in tokens):
            return tokens
        classes = self.vocab.itos if isinstance(self.vocab, Vocab) else list(self.vocab)
        is_id = (
            type(token) is int
            and token not in self._ignored
            and 0 <= token < len(classes)
            and isinstance(classes[token], str)
            for token in tokens
        )
        return [classes[token] if is_named else token for token, is_named in zip(tokens, is_id, strict=True)]


@kind_for(LabelField)
class LabelKind(TokensKind):
    field: LabelField
    is_label = True
    has_classes = True
    decoding = 'field.decode(ids, lens)'

    def __init__(self, field: LabelField, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        self.needs_list = False
        self.takes_number = False
        self.ignores_empty = '' in field._ignored

    def has_single_values(self) -> bool:
        return True

    def require_ready(self, class_names: Callable[[], list[str] | None], corpus_name: str) -> None:
        super().require_ready(class_names, corpus_name)
        names = self.own_classes(class_names)
        if names is not None and names != self.field.labels[: len(names)]:
            raise FormatError(
                f'{corpus_name}: field {self.field.name!r} has the classes {self.field.labels}, and this data numbers '
                f'them as {names}. Give it those as labels, or renumber the data with align_labels_with_mapping.'
            )

    def own_classes(self, class_names: Callable[[], list[str] | None]) -> list[str] | None:
        return class_names() if self.field.fn is None else None

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        return filter(self._is_class, _listed(self.field.preprocess(cell)))

    def count_types(self, column: MergedColumn) -> TokenCounts | None:
        if not self.is_by_type(column):
            return None
        counts = summed((group.tokens, group.counts) for group in self.groups(column))
        for label in (IGNORED, *self.field._ignored):
            del counts[label]
        return sorted_counts(self.field, counts)

    def n_tokens(self, cell: Any) -> int | None:
        labels = self.field.preprocess(cell)
        return len(labels) if _is_sequence(labels) else None

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        """A column of whole numbers holds labels as their ids."""
        is_numbered = self.field.fn is int or (self.field.fn is None and holds_integers(get_cells(filled=True)[0]))
        return self._as_ids(value) if is_numbered else super().to_cell(value, get_cells)

    def remark_on_unseen(self, total: int, examples: list[str]) -> str:
        remedy = USE_ALL_LABELS
        if all(re.fullmatch(r"'-?\d+'", example) for example in examples):
            remedy = (
                "If these are the classes' ids, read them as numbers with fn=per_token(int) or, for one label of each "
                f'sentence, fn=int. Otherwise: {remedy}'
            )
        return (
            f'gives -100, which a loss ignores, to {total} label(s) that are not among its classes, such as '
            f'{", ".join(examples)}. {remedy}'
        )

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        if len(set(map(has_length, values))) > 1:
            raise FormatError(f'Field {self.field.name!r} has a label for some sentences, and a list for others.')
        return super().to_shard(values, codec)

    def check(self, column: Any, beside: Beside) -> None:
        """If there is one encoder, labels of tokens must be as many as its words."""
        if len(beside.encoders) != 1 or not column.has_tokens:
            return
        ((encoder, encoded),) = beside.encoders.values()
        n_words = encoded.lengths[beside.rows].astype(int) - encoder.windows.root
        n_labels = column.lengths[beside.rows]
        for position in np.flatnonzero(n_labels != n_words)[:1].tolist():
            row = beside.rows[position : position + 1]
            is_text = isinstance(beside.cells(encoder, row)[0][0], str)
            remedy = 'give the encoder a list of words, and not a string' if is_text else 'make the two equally many'
            raise FormatError(
                f'{beside.locate(int(row[0]))}: field {self.field.name!r} has {n_labels[position]} labels for '
                f'{n_words[position]} words. For a label on each word, {remedy}. For several labels of the whole '
                'sentence, pass multiple=True.'
            )

    def place_arrays(self, ids: Taken, placing: Placing) -> Placed:
        """Packed labels get a place for each root, without which they would drift away from the encoder's words."""
        return place_tokens(ids, placing, placing.n_roots)

    def _is_class(self, label: Any) -> bool:
        return label != IGNORED and label not in self.field._ignored

    def _as_ids(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._as_ids, value))
        is_known = isinstance(value, str) and value in getattr(self.field, 'vocab', ())
        return self.field.vocab[value] if is_known else value


def _datasets_with(name: str, data: Any) -> list[Any]:
    """The datasets in `data`, without those that are known to lack a field of that name."""
    found = []
    for each in datasets_in(data):
        found += each._binding(name) if isinstance(each, Countable) else [each]
    return found


def vocab_of(labels: Iterable[Any]) -> Vocab:
    if isinstance(labels, str | set | frozenset | dict) or len(set(labels := list(labels))) < len(labels):
        raise ValueError(f'labels must be a list of distinct classes, in the order of their ids; got {labels!r}.')
    vocab = Vocab({}, specials=labels, unk_index=IGNORED)
    vocab.specials = []
    return vocab


def _is_score(label: Any) -> bool:
    if isinstance(label, float):
        return not label.is_integer()
    return isinstance(label, str) and re.fullmatch(r'-?\d+\.\d*[1-9]\d*', label) is not None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, 'tolist') else value
    return list(value) if _is_sequence(value) else [value]

"""What a build can tell of a transformer's input before the model meets it."""

import logging
from collections.abc import Sequence

from bucketdata.arrays.ids import IdColumn, Scalars
from bucketdata.arrays.ragged import Array
from bucketdata.corpus.corpus import Corpus
from bucketdata.corpus.rows import Rows
from bucketdata.errors import FormatError
from bucketdata.fields.encoder import EncoderField, encoders_in
from bucketdata.fields.field import RawField
from bucketdata.fields.label import LabelField
from bucketdata.fields.subword import SubwordField
from bucketdata.fields.tokenizer import TransformerTokenizer, piece_limit

logger = logging.getLogger(__name__)


def check_pieces(rows: Rows, fields: Sequence[RawField]) -> None:
    encoders = encoders_in(fields)
    for member, _, own in rows.by_member():
        columns = {name: column for name, column in member.columns.items() if isinstance(column, IdColumn)}
        for field in (field for field in fields if field.name in columns):
            if isinstance(field, SubwordField) and isinstance(field.tokenize, TransformerTokenizer):
                _report_long(field, columns[field.name], member.corpus, own)
            elif isinstance(field, LabelField) and len(encoders) == 1 and not isinstance(columns[field.name], Scalars):
                n_words = columns[encoders[0].name].lengths[own].astype(int) - encoders[0].windows.root
                _require_one_for_each(field, columns[field.name].lengths[own], n_words, member.corpus, own)


def _report_long(field: SubwordField, column: IdColumn, corpus: Corpus, rows: Array) -> None:
    if isinstance(field, EncoderField):
        long = rows[column.arrays['shapes'][rows, 1] >= field.windows.room]
        problem = f'a word that fills a whole row of {field.windows.max_pieces} pieces. Any more of it is left out'
    else:
        long = rows[column.sizes[rows].astype(int) > (limit := piece_limit(field.tokenize))]
        problem = f"more pieces than the model's limit of {limit}. tokenizer.encoder() would cut windows"
    if len(long):
        logger.warning(
            '%s: in field %r, %d sentence(s) have %s.', corpus.locate(int(long[0])), field.name, len(long), problem
        )


def _require_one_for_each(field: LabelField, n_labels: Array, n_words: Array, corpus: Corpus, rows: Array) -> None:
    if (n_labels != n_words).any():
        first = int((n_labels != n_words).argmax())
        raise FormatError(
            f'{corpus.locate(int(rows[first]))}: field {field.name!r} has {n_labels[first]} labels for '
            f'{n_words[first]} words. For a label on each word, give the encoder a list of words, and not a string.'
        )

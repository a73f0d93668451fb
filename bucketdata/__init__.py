"""Treebanks and labelled text as token-budget batches for PyTorch."""

from bucketdata import old_names as old_names
from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.packing import Packing
from bucketdata.batches.batch import Batch, collate_fn
from bucketdata.dataset import Dataset
from bucketdata.errors import BucketDataError, CacheError, FormatError, StateError
from bucketdata.fields import multi_label as multi_label
from bucketdata.fields.answer import AnswerField
from bucketdata.fields.chart import ChartField
from bucketdata.fields.custom import CustomField, Part
from bucketdata.fields.derived import Derived
from bucketdata.fields.embedding import Embedding
from bucketdata.fields.encoder.encoding import Encoding
from bucketdata.fields.encoder.tokenizer import TransformerTokenizer
from bucketdata.fields.field import Field
from bucketdata.fields.label import LabelField
from bucketdata.fields.raw import RawField
from bucketdata.fields.span import SpanField
from bucketdata.fields.subword import SubwordField
from bucketdata.fields.tokenwise import per_token
from bucketdata.fields.vocab import Vocab
from bucketdata.formats.arrow import Arrow
from bucketdata.formats.columns.transform import Columns
from bucketdata.formats.conll.transform import CoNLL
from bucketdata.formats.csv.transform import CSV
from bucketdata.formats.custom import FormatTransform
from bucketdata.formats.jsonl.format import JSONLines
from bucketdata.formats.segments.transform import Segments
from bucketdata.formats.text.transform import Text
from bucketdata.formats.tree.transform import Tree
from bucketdata.loading.loader import DataLoader
from bucketdata.loading.profiling import find_optimal_num_workers, optimize_dataloader, profile_dataloader
from bucketdata.loading.wrappers import PrefetchDataLoader, PrefetchGenerator
from bucketdata.pipeline.mixture import Mixture
from bucketdata.pipeline.ops import BatchOp, Filter, LengthFilter, SentenceOp, Sometimes, WordDropout
from bucketdata.pipeline.pipeline import Pipeline
from bucketdata.pipeline.recipe import EpochSchedule, RepeatSchedule
from bucketdata.records import BinaryDataset
from bucketdata.sampling.kmeans import kmeans
from bucketdata.sampling.sampler import Sampler
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Format, TableFormat
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform

__all__ = [
    'CSV',
    'AnswerField',
    'Arrow',
    'Batch',
    'BatchOp',
    'BinaryDataset',
    'BucketDataError',
    'CacheError',
    'ChartField',
    'Chunk',
    'CoNLL',
    'Columns',
    'CustomField',
    'DataLoader',
    'Dataset',
    'Derived',
    'Embedding',
    'Encoding',
    'EpochSchedule',
    'Field',
    'Filter',
    'Format',
    'FormatError',
    'FormatTransform',
    'JSONLines',
    'LabelField',
    'LengthFilter',
    'Mixture',
    'Packing',
    'Part',
    'Pipeline',
    'PrefetchDataLoader',
    'PrefetchGenerator',
    'RawField',
    'RepeatSchedule',
    'Sampler',
    'Segments',
    'Sentence',
    'SentenceOp',
    'Sometimes',
    'SpanField',
    'StateError',
    'SubwordField',
    'TableFormat',
    'Text',
    'TextColumn',
    'Transform',
    'TransformerTokenizer',
    'Tree',
    'Vocab',
    'WordDropout',
    'collate_fn',
    'find_optimal_num_workers',
    'kmeans',
    'optimize_dataloader',
    'per_token',
    'profile_dataloader',
]

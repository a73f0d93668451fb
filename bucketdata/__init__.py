"""Treebanks and tagged corpora as token-budget batches for PyTorch."""

from bucketdata.dataset import Dataset
from bucketdata.errors import BucketDataError, CacheError, FormatError, StateError
from bucketdata.fields.embedding import Embedding
from bucketdata.fields.field import ChartField, Field, RawField, SubwordField
from bucketdata.fields.tokenizer import TransformerTokenizer
from bucketdata.fields.tokenwise import per_token
from bucketdata.fields.vocab import Vocab
from bucketdata.formats.arrow import Arrow
from bucketdata.formats.columns import Columns
from bucketdata.formats.conll import CoNLL
from bucketdata.formats.jsonl import JSONLines
from bucketdata.formats.sentence import Sentence
from bucketdata.formats.transform import Transform
from bucketdata.formats.tree import Tree
from bucketdata.loading.batch import Batch, collate_fn
from bucketdata.loading.loader import DataLoader
from bucketdata.loading.prefetch import PrefetchDataLoader, PrefetchGenerator
from bucketdata.sampling.kmeans import kmeans
from bucketdata.sampling.sampler import Sampler

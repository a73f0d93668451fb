"""Cache, bucket and serve a treebank: `python examples/demo.py [FILE]`."""

import sys
import tempfile
import time
from pathlib import Path

from bucketdata import BucketDataError, CoNLL, Dataset, Field, SubwordField

SAMPLE = Path(__file__).parent / 'parsing' / 'sample' / 'train.conllu'


def open_treebank(path: Path, cache_folder: str, batch_size: int) -> Dataset:
    words = Field('words', pad='<pad>', unk='<unk>', bos='<bos>', lower=True)
    chars = SubwordField('chars', pad='<pad>', unk='<unk>', bos='<bos>', fix_len=20)
    tags, rels = Field('tags', bos='<bos>'), Field('rels', bos='<bos>')
    arcs = Field('arcs', bos='<bos>', use_vocab=False, fn=CoNLL.get_arcs)
    dataset = Dataset(CoNLL(FORM=(words, chars), CPOS=tags, HEAD=arcs, DEPREL=rels), path, cache=True, bin=cache_folder)
    words.build(dataset, min_freq=2)
    for field in (chars, tags, rels):
        field.build(dataset)
    return dataset.build(batch_size, n_buckets=32, shuffle=True)


def main(path: Path) -> None:
    batch_size = 500 if path == SAMPLE else 5000
    if path == SAMPLE:
        print('The sample treebank is synthetic. For your own, run: make demo DATA=file.conllu\n')
    with tempfile.TemporaryDirectory() as folder:
        for label in ('Reading and caching', 'Reopening the cache'):
            started = time.perf_counter()
            dataset = open_treebank(path, folder, batch_size)
            print(f'{label}: {time.perf_counter() - started:.3f} s')
        print(dataset)
        if not len(dataset):
            return
        started = time.perf_counter()
        padded = [batch[0].numel() for batch in dataset.loader]
        seconds, tokens = time.perf_counter() - started, sum(dataset.sizes)
        for _, batch in zip(range(3), dataset.loader, strict=False):
            print(' ', batch)
    print(f'{len(padded)} batches of at most {max(padded)} padded tokens (budget {batch_size})')
    print(f'Padding: {1 - tokens / sum(padded):.1%}')
    print(f'One epoch: {1e3 * seconds:.1f} ms, {tokens / seconds:,.0f} tokens a second\n')


if __name__ == '__main__':
    try:
        main(Path(sys.argv[1]) if sys.argv[1:] else SAMPLE)
    except (BucketDataError, FileNotFoundError) as error:
        sys.exit(f'error: {error}')

"""Runs on two torchrun agents. In its first life one node's rank fails, and the other is restarted for that."""

import os
import sys
import time
from pathlib import Path

import torch.distributed as dist

from bucketdata import Columns, Dataset, RawField

FOLDER, NODE = Path(sys.argv[1]), os.environ['GROUP_RANK']


def predict(name, tag, dies=False):
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), [['a'], ['b']])
    with data.build(1, distributed=True).writer(FOLDER / name) as writer:
        for batch in data.loader:
            batch.tags = [[tag]]
            writer.write(batch)
        if dies:
            while not list(FOLDER.glob('.alone*/*.done')):
                time.sleep(0.05)
            (FOLDER / 'failed').touch()
            os._exit(1)


if __name__ == '__main__':
    if not (FOLDER / 'failed').exists():
        predict('alone', 'old', dies=NODE == '1')
        time.sleep(100)
    predict('alone', 'new')
    dist.init_process_group('gloo')
    predict('together', 'new')
    (FOLDER / f'restarts-{os.environ["TORCHELASTIC_RESTART_COUNT"]}').touch()
    dist.destroy_process_group()

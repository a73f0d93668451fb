import builtins
import threading

import numpy as np
import pytest
import torch

from bucketdata import BinaryDataset, FormatError


def spread_over(folder, name, array, cuts):
    for number, part in enumerate(np.split(array, cuts)):
        part.tofile(folder / f'{name}-{number}.bin')
    return str(folder / f'{name}-*.bin')


@pytest.mark.parametrize(('world_size', 'prefetch'), [(1, 0), (1, 3), (4, 1), (200, 1)])
def test_a_click_log_is_shared_equally_across_uneven_files(tmp_path, world_size, prefetch):
    rng = np.random.default_rng(0)
    arrays = {
        'label': np.arange(103, dtype=np.int32)[:, None],
        'dense': rng.random((103, 13), np.float32),
        'sparse': rng.integers(2**32, size=(103, 26), dtype=np.uint32),
    }
    cuts = {'label': [0, 7, 7, 90], 'dense': [50], 'sparse': [1, 2, 103]}
    columns = {name: (spread_over(tmp_path, name, a, cuts[name]), a.dtype, a.shape[1:]) for name, a in arrays.items()}
    shares = []
    for rank in range(world_size):
        batches = list(BinaryDataset(columns, 10, prefetch=prefetch, rank=rank, world_size=world_size))
        rows = torch.cat([batch['label'] for batch in batches])[:, 0].tolist()
        assert rows == list(range(rows[0], rows[0] + -(-103 // world_size)))
        for name, array in arrays.items():
            served = np.concatenate([batch[name].numpy() for batch in batches])
            assert served.dtype == array.dtype and np.array_equal(served, array[rows])
        shares += rows
    assert set(shares) == set(range(103))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith('bucketdata-read')]


def test_any_order_works_and_only_needed_files_are_opened(tmp_path, monkeypatch):
    files = spread_over(tmp_path, 'x', np.arange(46, dtype='>i2'), [23])
    opened, real_open = set(), open
    monkeypatch.setattr(builtins, 'open', lambda path, *a, **k: opened.add(path.name) or real_open(path, *a, **k))
    dataset = BinaryDataset({'x': (files, '>i2', ())}, 5, drop_last=True, prefetch=2, rank=1, world_size=2)
    assert [dataset[i]['x'][0].item() for i in (3, 0, 1, 1, -2)] == [38, 23, 28, 28, 33]
    monkeypatch.undo()
    assert (len(dataset), opened) == (4, {'x-1.bin'})
    assert len(list(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1))) == 4
    with pytest.raises(IndexError):
        dataset[4]
    dataset.close()


def test_offsets_past_four_gibibytes(tmp_path):
    with open(tmp_path / 'sparse.bin', 'wb') as file:
        file.seek(5 << 30)
        file.write(np.array([7, 8], np.int64).tobytes())
    assert BinaryDataset({'x': ([tmp_path / 'sparse.bin'], torch.int64, 2)}, 4)[-1]['x'].tolist() == [[7, 8]]


def test_bad_files_are_clear_errors(tmp_path):
    files = spread_over(tmp_path, 'x', np.arange(6, dtype=np.int32), [])
    with pytest.raises(FormatError, match='x-0.bin: 24 bytes are not a whole number'):
        BinaryDataset({'x': (files, 'int32', 4)}, 1)
    with pytest.raises(FormatError, match="'x': 6, 'y': 3"):
        BinaryDataset({'x': (files, 'int32', 1), 'y': (files, 'int32', 2)}, 1)
    np.save(tmp_path / 'x.npy', np.arange(4))
    with pytest.raises(ValueError, match='bare records'):
        BinaryDataset({'x': (tmp_path / 'x.npy', 'int64', 1)}, 1)
    with pytest.raises(FileNotFoundError):
        BinaryDataset({'x': (tmp_path / 'none-*', 'int32', 1)}, 1)
    dataset = BinaryDataset({'x': (files, 'int32', 1)}, 6)
    (tmp_path / 'x-0.bin').write_bytes(b'1234')
    with pytest.raises(FormatError, match='shrunk'):
        list(dataset)


def test_threads_read_ahead_however_fast_the_loop(tmp_path, monkeypatch):
    files, threads, real_open = spread_over(tmp_path, 'x', np.arange(50, dtype=np.int8), []), [], open
    monkeypatch.setattr(
        builtins, 'open', lambda *a, **k: threads.append(threading.current_thread()) or real_open(*a, **k)
    )
    assert len(list(BinaryDataset({'x': (files, 'int8', 1)}, 1))) == len(threads) == 50
    assert threads.count(threading.current_thread()) == 1

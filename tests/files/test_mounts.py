"""File systems that refuse what a local Linux disk allows. Their refusals are simulated."""

import errno
import fcntl
import io
import ntpath
import os
import re
import shutil
import tempfile

import fsspec
import pytest

from bucketdata import CacheError, Columns, Dataset, FormatError, RawField
from bucketdata.files.parts import Parts
from tests.helpers import SAMPLE, Child, epoch, reference, write
from tests.writing.test_writer import tags_in, write_pass


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Gives a function that makes the folder refuse, with that errno, to rename whatever a test says."""
    folder = tmp_path / 'bucket'
    folder.mkdir()

    def refuse(number, is_refused):
        def guarded(rename):
            def call(source, target, **options):
                if str(source).startswith(str(folder)) and is_refused(str(source)):
                    raise OSError(number, os.strerror(number), str(source))
                rename(source, target, **options)

            return call

        for name in ('rename', 'replace'):
            monkeypatch.setattr(os, name, guarded(getattr(os, name)))
        # Python 3.10's pathlib has its own references to those.
        monkeypatch.setattr(type(folder), 'rename', lambda path, target: os.rename(path, target))
        return folder

    return refuse


REFUSALS = {
    'no folder': (errno.EMFILE, os.path.isdir),
    'no folder of several files': (errno.EMFILE, lambda path: os.path.isdir(path) and len(os.listdir(path)) > 1),
    'nothing': (errno.ENOSYS, lambda path: True),
    'no folder, as if it were missing': (errno.ENOENT, os.path.isdir),
}


@pytest.mark.parametrize('refusal', REFUSALS)
def test_the_default_cache_moves_to_the_users_folder_with_one_warning(mount, refusal, tmp_path, caplog):
    source = shutil.copy(SAMPLE, mount(*REFUSALS[refusal]))
    for _ in range(2):
        assert epoch(reference(source, cache=True).build(300).loader) == epoch(reference().build(300).loader)
    (message,) = caplog.messages
    assert 'cannot rename a folder' in message and str(tmp_path / 'user-cache') in message
    assert len(list(tmp_path.glob('user-cache/bucketdata/*/manifest.json'))) == 10


@pytest.mark.parametrize('refusal', REFUSALS)
def test_a_chosen_cache_folder_is_an_error_whose_remedy_works(mount, refusal, tmp_path):
    folder = mount(*REFUSALS[refusal])
    errors = [Child(lambda: reference(cache=True, bin=folder)) for _ in range(3)]
    for error in (child.result(20) for child in errors):
        assert isinstance(error, CacheError) and re.search('bucket cannot rename a folder.*bin=.*copied', str(error))
    expected = epoch(reference(cache=True, bin=tmp_path / 'local').build(300).loader)
    shutil.copytree(tmp_path / 'local', folder, dirs_exist_ok=True)
    assert epoch(reference(cache=True, bin=folder).build(300).loader) == expected


@pytest.mark.parametrize('world_size', [1, 3])
def test_a_writer_needs_no_rename_of_a_folder(mount, world_size, tmp_path, mode):
    path = write(tmp_path / 'x', 'a\tO\n\nb\tO\n\nc\tO\n')
    out = mount(*REFUSALS['no folder']) / 'out [1]'
    with pytest.raises(FormatError, match='parts='):
        for rank in range(world_size):
            write_pass(path, out, rank, 'Ω', world_size, encoding='latin-1', **mode)
    kept = os.listdir(out.parent)
    for tag in ('first', 'second'):
        for rank in range(world_size):
            write_pass(path, out, rank, tag, world_size, **mode)
        assert tags_in(out) == {tag}
    assert len(kept) == 1 and sorted(os.listdir(out.parent)) == [*kept, out.name]


def test_without_that_rename_one_rank_alone_gets_to_merge(mount):
    folder = mount(*REFUSALS['no folder']) / '.out.1-1.parts'
    for _ in range(2):
        with Parts(folder).begin(0):
            pass
        assert [Parts(folder).claim() for _ in range(3)] == [True, False, False]


def test_where_no_file_can_be_renamed_a_writer_fails_before_the_first_batch(mount):
    out = mount(*REFUSALS['nothing']) / 'out'
    data = Dataset(Columns({0: RawField('words')}), [['a']]).build(9)
    for begin in (data.writer(out).__enter__, lambda: data.save(out)):
        with pytest.raises(OSError, match='cannot rename a file.*s3://'):
            begin()
    assert not [path for path in out.parent.rglob('*') if path.is_file()]


def test_a_rename_that_succeeds_but_reports_a_failure_does_no_harm(sample, tmp_path, monkeypatch, caplog):
    def rename(source, target, real=os.rename):
        real(source, target)
        raise FileNotFoundError(errno.ENOENT, 'As NFS says when it has sent the request twice', str(source))

    monkeypatch.setattr(os, 'rename', rename)
    write_pass(write(tmp_path / 'x', 'a\tO\n'), tmp_path / 'out', 0, 'P', 1, cache=True)
    assert tags_in(tmp_path / 'out') == {'P'} and not caplog.text


def test_only_files_that_are_open_for_writing_are_synced_as_windows_requires(monkeypatch):
    modes = []
    monkeypatch.setattr(os, 'fsync', lambda file: modes.append(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE))
    assert len(reference(io.BytesIO(SAMPLE.read_bytes()), cache=True).build(99)) == 300
    assert modes and os.O_RDONLY not in modes


def test_an_upload_uses_no_file_that_windows_would_keep_to_its_maker(monkeypatch):
    monkeypatch.setattr(tempfile, 'NamedTemporaryFile', None)
    reference().save('memory://windows/saved.conllu')
    assert fsspec.filesystem('memory').cat('windows/saved.conllu') == SAMPLE.read_bytes()


def test_parts_lie_beside_an_output_with_a_windows_path(monkeypatch):
    class WindowsOutput:
        path = r'C:\out\p.conllu'
        url = file = storage_options = None

    monkeypatch.setattr('bucketdata.files.parts.os', type('os', (), {'path': ntpath}))
    assert Parts.beside(WindowsOutput, 'run-1', 2).name == r'C:\out\.p.conllu.run-1.parts'

"""URLs, against a real S3 server on loopback. A proxy in front of it counts the downloads, and can cut them short."""

import gzip
import http.client
import io
import os
import socket
import threading
import uuid
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

import fsspec
import pytest

from bucketdata import BinaryDataset, CoNLL, Dataset, Embedding, RawField
from bucketdata.cli.main import main
from tests.files.test_http import archive
from tests.helpers import SAMPLE, conll, epoch, reference, run_python, write


class Proxy(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get('Content-Length', 0)))
        upstream = http.client.HTTPConnection('127.0.0.1', self.server.upstream_port)
        upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != 'Expect'})
        response = upstream.getresponse()
        content = response.read()
        if self.command == 'GET' and '?' not in self.path:
            self.server.downloads.append(self.path)
            content = content[: len(content) // 2] if self.server.drops else content
        self.send_response(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ('server', 'date', 'connection'):
                self.send_header(name, value)
        self.send_header('Connection', 'close')
        self.end_headers()
        self.wfile.write(content)

    protocol_version = 'HTTP/1.1'
    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope='module')
def server():
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch, ThreadingHTTPServer(('127.0.0.1', 0), Proxy) as proxy:
        # Whatever a test leaves out, nothing may look for credentials or a server beyond loopback.
        settings = {'ACCESS_KEY_ID': 'test', 'SECRET_ACCESS_KEY': 'test', 'EC2_METADATA_DISABLED': 'true'}
        settings |= {'ENDPOINT_URL': f'http://127.0.0.1:{proxy.server_port}', 'DEFAULT_REGION': 'us-east-1'}
        settings |= {'CONFIG_FILE': os.devnull, 'SHARED_CREDENTIALS_FILE': os.devnull, 'MAX_ATTEMPTS': '1'}
        for name, value in settings.items():
            patch.setenv(f'AWS_{name}', value)
        patch.setenv('NO_PROXY', '127.0.0.1'), patch.setenv('no_proxy', '127.0.0.1')
        s3 = ThreadedMotoServer('127.0.0.1', 0, verbose=False)
        s3.start()
        proxy.upstream_port = s3.get_host_and_port()[1]
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy
        proxy.shutdown()
        s3.stop()


@pytest.fixture
def s3(server):
    """A file system that is not the one that the library gets, so that it shares no listings with that."""
    server.downloads, server.drops = [], False
    return fsspec.filesystem('s3', skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f's3://{name}'


def words_of(data, **options):
    return list(Dataset(CoNLL(FORM=RawField('words')), data, **options).words)


def test_a_url_gives_what_the_file_does(s3, bucket, mode, chunk_bytes):
    chunk_bytes(30_000)
    s3.pipe(f'{bucket}/train.conllu.gz', gzip.compress(SAMPLE.read_bytes()))
    remote, local = (
        reference(f'{bucket}/train.conllu.gz', n_jobs=2, **mode).build(200, n_workers=1),
        reference().build(200),
    )
    assert epoch(remote.loader) == epoch(local.loader)
    assert remote.loader.state_dict() == local.loader.state_dict()


def test_folders_globs_and_lists_of_urls(s3, bucket, tmp_path, mode):
    s3.pipe({f'{bucket}/c/{name}': conll(name).encode() for name in ('b.conllu', 'a.conllu', '.x/h.conllu', 'README')})
    both = [f'{bucket}/c/a.conllu', write(tmp_path / 'b.conllu', conll('b.conllu'))]
    for data in (f'{bucket}/c', f'{bucket}/c/', f'{bucket}/c/*.conllu', f'{bucket}/**/*.conllu', both):
        assert words_of(data, **mode) == [('a.conllu',), ('b.conllu',)]


@pytest.mark.parametrize('name', ['x.conllu', 'x.txt'])
def test_a_source_is_downloaded_once_until_it_changes(server, s3, bucket, name, tmp_path):
    for number, word in enumerate('ab', 1):
        s3.pipe(f'{bucket}/{name}', (conll(word) if name == 'x.conllu' else word).encode())
        assert [words_of(f'{bucket}/{name}', cache=True) for _ in range(3)] == [[(word,)]] * 3
        assert len(server.downloads) == number
    assert len(list(tmp_path.glob('user-cache/bucketdata/copy-*'))) == 2
    assert main(['cache', 'verify']) == main(['cache', 'prune', '--all', '--yes']) == 0
    assert not list(tmp_path.glob('user-cache/bucketdata/*'))


def test_storage_options_reach_the_source_and_its_outputs_but_not_the_cache(server, s3, bucket, tmp_path, monkeypatch):
    s3.pipe(f'{bucket}/x.conllu', conll('a').encode())
    options = {'endpoint_url': os.environ['AWS_ENDPOINT_URL'], 'key': 'test', 'secret': 'hush-hush'}
    with socket.socket() as closed:
        closed.bind(('127.0.0.1', 0))
        monkeypatch.setenv('AWS_ENDPOINT_URL', f'http://127.0.0.1:{closed.getsockname()[1]}')
        data = reference(f'{bucket}/x.conllu', cache=True, bin=tmp_path / 'bin', storage_options=options)
        data.select([0]).save(f'{bucket}/out.conllu.gz')
        reference(io.StringIO(conll('b'))).save(f'{bucket}/other.conllu', storage_options=options)
    monkeypatch.undo()
    assert (
        gzip.decompress(s3.cat(f'{bucket}/out.conllu.gz')) + s3.cat(f'{bucket}/other.conllu')
        == conll('a', 'b').encode()
    )
    assert not [path for path in tmp_path.rglob('*.json') if 'hush' in path.read_text()]


@pytest.mark.parametrize('world_size', [1, 3])
def test_ranks_write_predictions_to_one_url(s3, bucket, world_size):
    for rank in range(world_size):
        assert not s3.exists(f'{bucket}/out.conllu')
        data = reference().build(300, rank=rank, world_size=world_size, even=False)
        with data.writer(f'{bucket}/out.conllu') as writer:
            for batch in data.loader:
                batch.tags = [['Z'] * len(sentence.words) for sentence in batch.sentences]
                writer.write(batch)
    assert {tags[0] for tags in reference(f'{bucket}/out.conllu').tags} == {'Z'}
    assert [Path(path).name for path in s3.find(bucket)] == ['out.conllu']


def test_a_missing_key_or_bucket_is_a_clear_error(s3, bucket, tmp_path, mode):
    for url in (f'{bucket}/none.conllu', f'{bucket}/*.conllu', 's3://no-such-bucket/x.conllu'):
        with pytest.raises(FileNotFoundError, match=url.replace('*', r'\*')):
            words_of(url, **mode)
    with pytest.raises(FileNotFoundError, match='no-such-bucket/x.conllu cannot be written'):
        reference().save('s3://no-such-bucket/x.conllu')
    assert not list(tmp_path.rglob('manifest.json'))


def test_a_dropped_connection_is_a_clear_error_and_publishes_nothing(server, s3, bucket, tmp_path, mode, monkeypatch):
    monkeypatch.setattr('s3fs.S3FileSystem.retries', 1)
    s3.pipe(f'{bucket}/x.conllu', SAMPLE.read_bytes())
    server.drops = True
    with pytest.raises(ConnectionError, match=f'{bucket}/x.conllu could not be read.*try again'):
        words_of(f'{bucket}/x.conllu', **mode)
    assert {path.name for path in tmp_path.rglob('*') if path.is_file()} <= {'owner.json', 'end.json', 'pulse.json'}
    server.drops = False
    assert len(words_of(f'{bucket}/x.conllu', **mode)) == 300


def test_without_s3fs_the_error_says_to_install_it(server, tmp_path):
    script = """
import sys
sys.modules['s3fs'] = None
from bucketdata import CoNLL, Dataset
Dataset(CoNLL(), 's3://bucket/x.conllu', cache=True, bin='bin')
"""
    error = run_python('-c', script, cwd=tmp_path, check=False).stderr.splitlines()[-1]
    assert error.startswith('ImportError: s3://bucket/x.conllu needs a package') and 'Install s3fs' in error
    assert not os.listdir(tmp_path)


def test_what_must_be_local_refuses_a_url_and_makes_no_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for call, message in [
        (lambda: reference(cache=True, bin='memory://bin'), 'bin, must be on a local'),
        (lambda: reference(cache=True, bin=Path('memory://bin')), 'Pass the URL as a string'),
        (lambda: reference().save(Path('memory://out/x')), 'Pass the URL as a string'),
        (lambda: reference().save('nonsense://out/x'), 'not a URL that fsspec can open'),
        (lambda: BinaryDataset({'x': ('memory://x.bin', 'int8', 1)}, 1), 'must be on a local'),
        (lambda: reference(storage_options={'anon': True}), 'storage_options is for URLs'),
        (lambda: reference().save('x', storage_options={'anon': True}), 'storage_options is for URLs'),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert main(['cache', 'list', 'memory://bin']) == 1 and 'is a URL' in capsys.readouterr().err
    assert not os.listdir(tmp_path)


def test_other_file_systems_work_too(tmp_path, mode):
    for word in 'ab':
        with zipfile.ZipFile(tmp_path / 'x.zip', 'w') as archive:
            archive.writestr('in/x.conllu', conll(word)), archive.writestr('x.vec', 'a 1 2\n')
        assert words_of(f'zip://in/x.conllu::{tmp_path}/x.zip', **mode) == [(word,)]
        assert words_of(f'zip://*/*.conllu::{tmp_path}/x.zip', **mode) == [(word,)]
    assert Embedding(f'zip://x.vec::{tmp_path}/x.zip').tokens == ['a']


def test_a_password_stays_out_of_messages():
    with pytest.raises(ValueError, match='^nonsense://host/x.conllu is not'):
        words_of('nonsense://user:hush@host/x.conllu?token=hush')


class Failing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path[1:4]))
        self.send_header('Content-Length', '999')
        self.end_headers()
        self.wfile.write(conll('a').encode())

    do_HEAD, log_message = do_GET, Proxy.log_message


def test_an_http_failure_is_named(server):
    with ThreadingHTTPServer(('127.0.0.1', 0), Failing) as failing:
        threading.Thread(target=failing.serve_forever, daemon=True).start()
        root = f'http://127.0.0.1:{failing.server_port}'
        for status, kind in ((404, FileNotFoundError), (403, PermissionError), (503, ConnectionError)):
            with pytest.raises(kind, match='no such file' if status == 404 else f'status {status}'):
                words_of(f'{root}/{status}.conllu')
        with urlopen(f'{root}/200.conllu') as response, pytest.raises(ConnectionError, match='bytes early'):
            words_of(response)
        failing.shutdown()


@pytest.mark.parametrize('kind', ['zip', 'tar'])
def test_an_archive_that_is_replaced_after_its_folder_was_listed_is_read_anew(s3, bucket, mode, kind):
    s3.pipe(f'{bucket}/ud/dev.conllu', conll('dev').encode())
    for word in ('old', 'new', 'longer' * 200):
        s3.pipe(f'{bucket}/ud/all.{kind}', archive(kind, conll(word)))
        assert words_of(f'{kind}://x.conllu::{bucket}/ud/all.{kind}', **mode) == [(word,)]
        assert words_of(f'{bucket}/ud/*.conllu') == [('dev',)]


def test_a_cached_folder_opens_offline_but_not_for_another_endpoint(server, s3, bucket, monkeypatch, caplog):
    s3.pipe({f'{bucket}/c/{word}.conllu': conll(word).encode() for word in 'ab'})
    for _ in range(2):
        assert words_of(f'{bucket}/c', cache=True) == [('a',), ('b',)]
        monkeypatch.setattr('s3fs.S3FileSystem.retries', 1)
        monkeypatch.setattr(server, 'verify_request', lambda *_: False)
    assert caplog.text.count('The cached copy') == 1
    with pytest.raises(ConnectionError, match='No cached copy'):
        words_of(f'{bucket}/c', cache=True, storage_options={'endpoint_url': os.environ['AWS_ENDPOINT_URL']})


def test_a_presigned_url_is_fetched_once_however_often_it_is_signed(s3, bucket, tmp_path):
    s3.pipe(f'{bucket}/a b.conllu', conll('a').encode())
    urls = {s3.sign(f'{bucket}/a b.conllu', expiration=seconds) for seconds in (100, 200)}
    assert [words_of(url, cache=True) for url in urls] == [[('a',)]] * 2
    assert len(list(tmp_path.rglob('copy-*'))) == len(list(tmp_path.rglob('url-*'))) == 1

"""Web addresses, against servers and proxies on loopback."""

import asyncio
import gzip
import io
import logging
import os
import shutil
import tarfile
import threading
import time
import traceback
import zipfile
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import aiohttp
import fsspec
import pytest

from bucketdata import CoNLL, Dataset, Embedding, FormatError, RawField, Text
from bucketdata.cli.main import main
from tests.helpers import Pairs, conll, pairs

SECRET = 'hush' * 2


class Handler(BaseHTTPRequestHandler):
    """Serves `files` by path and query, or else by path. A request for a whole URL, as to a proxy, is served too."""

    def do_HEAD(self, pause=None):
        server = self.server
        server.requests.append((self.command, self.path, self.headers))
        address = urlsplit(self.path)
        body = server.files.get(f'{address.path}?{address.query}', server.files.get(unquote(address.path)))
        status = server.status.get(self.command) or (404 if body is None else 302 if isinstance(body, list) else 200)
        self.send_response(status)
        if status == 302:
            self.send_header('Location', body[0])
        body = body if status == 200 else b''
        self.send_header('Content-Length', str(len(body)))
        if server.etag:
            self.send_header('ETag', server.etag)
        self.end_headers()
        for piece in [] if pause is None else body.splitlines(keepends=True) if pause else [body]:
            self.wfile.write(piece)
            time.sleep(pause)

    def do_GET(self):
        self.do_HEAD(self.server.pause)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(('127.0.0.1', 0), Handler)
        self.root = f'http://127.0.0.1:{self.server_port}'
        self.files = {'/x.conllu': conll('a').encode()}
        self.requests = []
        self.status = {}
        self.etag = '"1"'
        self.pause = 0
        self.is_up = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, request, address):
        return self.is_up

    def handle_error(self, request, address):
        pass

    @property
    def downloads(self):
        return [path for command, path, _ in self.requests if command == 'GET']


@pytest.fixture
def start(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith('_proxy')]:
        monkeypatch.delenv(name)
    servers = []
    yield lambda: servers.append(Server()) or servers[-1]
    for each in servers:
        each.shutdown()
        each.server_close()


@pytest.fixture
def server(start):
    return start()


def words_of(data, **options):
    return [' '.join(words) for words in Dataset(CoNLL(FORM=RawField('words')), data, **options).words]


def copies(folder):
    return list(folder.rglob('copy-*/source-*'))


def archive(kind, text):
    buffer = io.BytesIO()
    if kind == 'zip':
        with zipfile.ZipFile(buffer, 'w') as file:
            file.writestr('x.conllu', text)
    else:
        with tarfile.open(fileobj=buffer, mode='w') as file:
            member = tarfile.TarInfo('x.conllu')
            member.size = len(text)
            member.mtime = 1
            file.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ('given', 'sent'),
    [
        ('/x.conllu?scope=ud%2Fen&until=12%3A00&a=b+c%2B', None),
        ('/%78%2Econllu?lower=%2f', None),
        ('/é 100%.conllu?scope=ud%2Fen', '/%C3%A9%20100%25.conllu?scope=ud%2Fen'),
    ],
)
@pytest.mark.parametrize('is_redirected', [False, True])
def test_a_url_is_sent_as_it_was_issued_but_for_what_cannot_be_sent(server, given, sent, is_redirected):
    server.files['/é 100%.conllu'] = conll('a').encode()
    server.files['/moved.conllu'] = [given.encode().decode('latin-1')]
    assert words_of(server.root + ('/moved.conllu' if is_redirected else given)) == ['a']
    assert server.downloads[-1] == (sent or given)


def test_only_silence_ends_a_download(server, monkeypatch):
    monkeypatch.setattr('aiohttp.client.DEFAULT_TIMEOUT', aiohttp.ClientTimeout(total=0.2))
    fsspec.get_filesystem_class('http').clear_instance_cache()
    server.files['/x.conllu'] = conll(*'abcde').encode()
    server.pause = 0.06
    assert words_of(f'{server.root}/x.conllu') == list('abcde')

    server.pause = 2
    impatient = {'client_kwargs': {'timeout': aiohttp.ClientTimeout(sock_read=0.2)}}
    with pytest.raises(ConnectionError, match='x.conllu could not be read.*Timeout'):
        words_of(f'{server.root}/x.conllu', storage_options=impatient)


def test_a_server_that_never_answers_is_not_called_a_missing_file(server, monkeypatch):
    async def time_out(*arguments, **options):
        raise asyncio.TimeoutError

    monkeypatch.setattr('fsspec.implementations.http._file_info', time_out)
    with pytest.raises(ConnectionError, match='TimeoutError'):
        words_of(f'{server.root}/x.conllu')


@pytest.mark.parametrize('variable', ['http_proxy', 'HTTP_PROXY'])
@pytest.mark.parametrize('prefix', ['http://', '', 'http://user:word@'])
@pytest.mark.parametrize('url', ['{}/x.conllu', 'tar://x.conllu::{}/x.tar'])
def test_a_proxy_is_used_unless_the_host_is_exempt(start, monkeypatch, variable, prefix, url):
    origin = start()
    proxy = start()
    for each, word in ((origin, 'direct'), (proxy, 'proxied')):
        each.files = {'/x.conllu': conll(word).encode(), '/x.tar': archive('tar', conll(word))}
    monkeypatch.setenv(variable, prefix + proxy.root.removeprefix('http://'))
    assert words_of(url.format(origin.root)) == ['proxied']
    assert all(('Proxy-Authorization' in headers) == ('@' in prefix) for _, _, headers in proxy.requests)
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    assert words_of(url.format(origin.root)) == ['direct']


def test_the_users_options_reach_the_server_and_netrc_does_not(server, tmp_path, monkeypatch):
    (tmp_path / 'netrc').write_text('default login user password word\n')
    monkeypatch.setenv('NETRC', str(tmp_path / 'netrc'))
    options = {'headers': {'Authorization': 'Bearer 1'}, 'client_kwargs': {'headers': {'X-Job': '7'}}}
    assert words_of(f'{server.root}/x.conllu', storage_options=options) == ['a']
    assert (server.requests[-1][2]['Authorization'], server.requests[-1][2]['X-Job']) == ('Bearer 1', '7')
    assert options['client_kwargs'] == {'headers': {'X-Job': '7'}}
    words_of(f'{server.root}/x.conllu')
    assert 'Authorization' not in server.requests[-1][2]


SIGNED = {
    'S3': 'X-Amz-Algorithm=A&X-Amz-Credential=k%2F{0}&X-Amz-Date={0}&X-Amz-Expires=9&X-Amz-Signature={0}',
    'older S3': 'AWSAccessKeyId=k&Expires={0}&Signature={0}',
    'Google': 'X-Goog-Date={0}&X-Goog-Signature={0}',
    'Azure': 'sv=1&se={0}&sr=b&sp=r&sig={0}',
    'CloudFront': 'v=2&Policy={0}&Signature={0}&Key-Pair-Id=k',
}


@pytest.mark.parametrize('query', SIGNED.values(), ids=SIGNED)
def test_a_url_that_is_signed_anew_is_neither_downloaded_nor_stored_anew(server, tmp_path, query):
    for number in range(3):
        server.is_up = number < 2
        assert words_of(f'{server.root}/x.conllu?{query.format(number)}', cache=True) == ['a']
    assert len(server.downloads) == len(copies(tmp_path)) == 1


@pytest.mark.parametrize('etag', ['"1"', None])
def test_a_token_of_an_unknown_kind_costs_one_download_and_no_copy(server, tmp_path, etag):
    server.etag = etag
    for token in '112233':
        assert words_of(f'{server.root}/x.conllu?ticket={token}', cache=True) == ['a']
    assert (len(server.downloads), len(copies(tmp_path))) == (3 if etag else 6, 1)


def test_a_query_that_chooses_the_file_is_never_taken_for_a_signature(server):
    urls = [f'/get.conllu?id={word}&signature=1' for word in 'ab']
    server.files = {url: conll(word).encode() for url, word in zip(urls, 'ab', strict=True)}
    for server.is_up in (True, True, False):
        assert [words_of(server.root + url, cache=True) for url in urls] == [['a'], ['b']]
    with pytest.raises(ConnectionError, match='No cached copy'):
        words_of(f'{server.root}/get.conllu?id=c&signature=1', cache=True)


@pytest.mark.parametrize('failure', ['down', 202, 403, 503])
@pytest.mark.parametrize('etag', ['"1"', None])
@pytest.mark.parametrize('url', ['{}/x.conllu', 'tar://*.conllu::{}/x.tar', 'tar://x.conllu::{}/x.tar.gz?sig=1'])
def test_a_cached_url_opens_without_its_server_and_warns(server, failure, etag, url, caplog):
    url = url.format(server.root)
    for word in ('old', 'new'):
        server.etag = etag and f'"{word}"'
        server.files = {'/x.conllu': conll(word).encode(), '/x.tar': archive('tar', conll(word))}
        server.files['/x.tar.gz'] = gzip.compress(server.files['/x.tar'])
        assert words_of(url, cache=True) == [word]
    assert not caplog.text
    server.is_up = failure != 'down'
    server.status = dict.fromkeys(('HEAD', 'GET'), failure)
    assert words_of(url, cache=True) == ['new']
    assert 'cached copy' in caplog.text and 'may be out of date' in caplog.text
    for options in ({}, {'cache': True, 'binarize': True}):
        with pytest.raises(PermissionError if failure == 403 else ConnectionError):
            words_of(url, **options)


@pytest.mark.parametrize('answer', [b'<html>Log in\n', b''])
def test_an_answer_without_sentences_does_not_become_the_offline_copy(server, answer):
    url = f'{server.root}/x.conllu'
    words_of(url, cache=True)
    server.files['/x.conllu'] = answer
    with pytest.raises(FormatError) if answer else nullcontext():
        words_of(url, cache=True)
    server.is_up = False
    assert words_of(url, cache=True) == ['a']


def test_a_redirect_to_another_file_of_the_same_size_and_version_is_followed(server, tmp_path):
    server.files = {f'/{folder}/x.conllu': conll(word).encode() for folder, word in ('1a', '2b', '3b')}
    for folder, word in ('1a', '2b', '3b', '3b'):
        server.files['/latest.conllu'] = [f'/{folder}/x.conllu?sig={len(server.requests)}']
        assert words_of(f'{server.root}/latest.conllu', cache=True) == [word]
    assert (len(server.downloads), len(copies(tmp_path))) == (2 * 3, 2)


def test_a_query_that_is_given_as_an_option_chooses_the_file_too(server):
    server.files = {f'/get.conllu?key={word}': conll(word).encode() for word in 'ab'}
    for word in 'ab':
        assert words_of(f'{server.root}/get.conllu', cache=True, storage_options={'params': {'key': word}}) == [word]


def test_a_header_may_choose_the_file_unless_it_is_a_credential(server):
    for word, token in ('a1', 'a2', 'b2'):
        server.files['/x.conllu'] = conll(word).encode()
        options = {'headers': {'Accept-Language': word, 'Authorization': token}}
        assert words_of(f'{server.root}/x.conllu', cache=True, storage_options=options) == [word]
    assert len(server.downloads) == 2


def test_a_proxys_refusal_is_blamed_on_the_proxy(start, monkeypatch):
    monkeypatch.setenv('https_proxy', start().root)
    with pytest.raises(ConnectionError, match=r'through the proxy \(HTTP status 501'):
        words_of(f'{start().root.replace("http", "https")}/x.conllu')


def test_offline_is_an_error_where_the_file_is_gone_or_its_copy_is(server, tmp_path):
    url = f'{server.root}/x.conllu'
    words_of(url, cache=True)
    server.files = {}
    with pytest.raises(FileNotFoundError):
        words_of(url, cache=True)
    server.is_up = False
    shutil.rmtree(copies(tmp_path)[0].parent)
    with pytest.raises(ConnectionError, match='To work offline'):
        words_of(url, cache=True)


def test_lists_and_aligned_files_open_offline_in_their_order(server, tmp_path, monkeypatch, capsys):
    server.files = {
        f'/{name}': text.encode() for name, text in {'a.de': 'ja', 'a.en': 'yes', 'b.conllu': conll('b')}.items()
    }
    (tmp_path / 'c.conllu').write_text(conll('c'))
    for server.is_up in (True, False):
        listed = [tmp_path / 'c.conllu', f'{server.root}/b.conllu?sig=1', f'{server.root}/b.conllu?sig=2']
        assert words_of(listed, cache=True) == ['c', 'b', 'b']
        aligned = {key: f'{server.root}/a.{key}' for key in ('de', 'en')}
        (sentence,) = Dataset(Text({'de': RawField('de'), 'en': RawField('en')}), aligned, cache=True)
        assert (list(sentence.de), list(sentence.en)) == (['ja'], ['yes'])


@pytest.mark.parametrize('kind', ['tar', 'zip'])
def test_a_member_of_a_local_archive_is_read_anew_when_only_its_content_changes(tmp_path, kind):
    for word in 'aab':
        (tmp_path / f'x.{kind}').write_bytes(archive(kind, conll(word)))
        assert words_of(f'{kind}://x.conllu::{tmp_path}/x.{kind}', cache=True) == [word]
    (tmp_path / f'x.{kind}').write_bytes(b'damaged')
    with pytest.raises(OSError):
        words_of(f'{kind}://x.conllu::{tmp_path}/x.{kind}', cache=True)


class Fetching(Pairs):
    def load(self, data, **kwargs):
        yield self.sentence_class(self, 'a ||| b', 0)


def opened_by_fsspec(url):
    file = io.BytesIO(b'1\tbad\n')
    file.path = url
    return words_of(file, cache=True)


SECRET_URLS = {
    'signed': f'http://{{}}/x.conllu?a=b/c&sig={SECRET}',
    'tokens': f'http://{SECRET}@{{}}/x.conllu?{SECRET}',
    'a slash in a password': f'http://user:a/{SECRET}@{{}}/x.conllu#{SECRET}',
}
USES = {
    'in memory': words_of,
    'cached': lambda url: words_of(url, cache=True),
    'in a list': lambda url: words_of([url, url], cache=True),
    'in an archive': lambda url: words_of(f'zip://x.conllu::{url}', cache=True),
    'mistyped': lambda url: words_of(f' {url}'),
    'one too many': lambda url: main(['stats', 'x', url]),
    'open': opened_by_fsspec,
    'vectors': Embedding,
    'a custom load': lambda url: Dataset(pairs(Fetching), url, cache=False),
    'saved to': lambda url: Dataset(CoNLL(), [['a']]).save(url),
    'check': lambda url: main(['check', url]),
    'stats': lambda url: main(['stats', url, '--json']),
    'binarize': lambda url: main(['binarize', url, '--bin', os.environ['XDG_CACHE_HOME']]),
}


@pytest.mark.parametrize('use', USES)
@pytest.mark.parametrize('url', list(SECRET_URLS.values()), ids=SECRET_URLS)
def test_no_secret_reaches_an_error_a_log_or_the_cache(server, use, url, tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    url = url.format(server.root.removeprefix('http://'))
    said = []
    for server.status in ({'GET': 503}, {'GET': 403, 'HEAD': 403}, {'GET': 404, 'HEAD': 404}, {'HEAD': 403}, {}, None):
        server.is_up = server.status is not None
        try:
            said.append(repr(USES[use](url)))
        except (Exception, SystemExit):
            said.append(traceback.format_exc())
    stored = [f'{path}{path.read_bytes() if path.is_file() else ""}' for path in tmp_path.glob('user-cache/**/*')]
    everything = '\n'.join([*said, caplog.text, *capsys.readouterr(), *stored])
    assert 'x.conllu' in everything
    assert [line for line in everything.splitlines() if SECRET in line] == []

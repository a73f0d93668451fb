"""`Store.get(key, build)`: find the layer that a key names, wait for whoever builds it, or build it."""

import errno
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from bucketdata.arrays.ids import NamedArrays
from bucketdata.cache.claim import CannotRenameError, Claim
from bucketdata.cache.digests import json_digest, noted_digest, source_digests
from bucketdata.cache.layer import LAYER_NAME, Layer, NewerFormatError, is_readable
from bucketdata.cache.neighbours import Neighbours
from bucketdata.cache.stage import DiskStage, Stage
from bucketdata.errors import BucketDataError, CacheError
from bucketdata.files.nfs import refresh
from bucketdata.files.remote import DISK_FULL
from bucketdata.support.checks import Remarks
from bucketdata.support.fingerprint import Fingerprinter
from bucketdata.support.parallel import Workers

logger = logging.getLogger(__name__)

BESIDE_SOURCE = '.bucketdata'


class Key(NamedTuple):
    """Names a layer. `description` has an entry for each thing that the layer depends on.

    `printer` made the entries that describe the user's code, and can say more about them.
    """

    kind: str
    name: str
    description: dict[str, Any]
    printer: Fingerprinter | None = None


class Store:
    """Layers in memory. A key there cannot vouch for the user's code, so `get` builds every time.

    For `find`, it keeps the latest layer of each kind and name, unless that is of a view's rows alone.
    """

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], Stage] = {}

    def get(self, key: Key, build: Callable[[Any], dict[str, Any]]) -> NamedArrays:
        """The layer for `key`. If it has to be built, `build` fills a stage and returns the layer's meta."""
        layer = Stage()
        layer.key = key
        layer.meta = build(layer)
        if 'rows' not in key.description:
            self._latest[key.kind, key.name] = layer
        return layer

    def find(self, key: Key) -> NamedArrays | None:
        """The layer for `key`, if it has been built."""
        layer = self._latest.get((key.kind, key.name))
        return layer if layer is not None and layer.key == key else None


class ReadOnlyError(CacheError):
    """A layer is missing, and there is nowhere to build it."""


def user_cache_folder() -> Path:
    return Path(os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')) / 'bucketdata'


class DiskStore(Store):
    """Layers are looked for in all `folders`, and built in the first that can be written to.

    A layer is never changed or removed. With `rebuild`, each gets a new generation, and the highest one
    that this user can read is current. `sources` names the corpus.
    """

    def __init__(self, folders: Sequence[Path], sources: Sequence[str], rebuild: bool = False) -> None:
        self.folders = [folder.absolute() for folder in folders]
        # Paths, so that a layer stays mapped only while something uses it.
        self._opened: dict[Path, None] = {}
        # Why a folder that can be written to takes no layer all the same.
        self._refusals: dict[Path, str] = {}
        for folder in self.folders:
            refresh(folder)
        # What is noted about a source may also lie in the user's own folder.
        self.note_folders = list(dict.fromkeys([*self.folders, user_cache_folder()]))
        self._sources = sources[:8]
        self._rebuild = rebuild
        self._remarks = Remarks(logger)

    @property
    def layers(self) -> list[Layer]:
        """Those that were opened."""
        return list(map(Layer, self._opened))

    def get(self, key: Key, build: Callable[[DiskStage], dict[str, Any]]) -> Layer:
        label, stem = _names(key)
        # Before the search, or a layer that is published in between would be built once more.
        generation = max(_next_generation(folder, stem) for folder in self.folders)
        layer, reason = self._search(stem, key)
        if layer is not None:
            return layer
        folder = self._writable_folder(label, reason)
        content = {'description': json.loads(json.dumps(key.description)), 'sources': self._sources}
        if key.printer is not None and (reached := key.printer.attributes_behind(key.description)):
            content['reached'] = reached
        why = reason or self._why(key, content)
        while True:
            target = folder / f'{stem}-{generation}'
            logger.info('Building the %s layer of %r in %s: %s.', key.kind, key.name, target, why)
            try:
                if _build_or_wait(target, build, content):
                    return self._open(target, key)
                generation = _next_generation(folder, stem)
            except CannotRenameError as error:
                self._refusals[folder] = str(error)
                folder = self._writable_folder(label, reason)

    def find(self, key: Key) -> Layer | None:
        return self._search(_names(key)[1], key)[0]

    def find_copy(self, stem: str, name: str) -> Layer | None:
        return self._search(stem, Key('copy', name, {}))[0]

    def has(self, key: Key) -> bool:
        """Whether a layer has been published for `key`. It is not opened."""
        return any(_readable_generation(folder, _names(key)[1]) for folder in self.folders)

    def digests(self, paths: Sequence[Path], workers: Workers) -> list[str]:
        return source_digests(paths, self.note_folders, workers)

    def noted_digest(self, name: str, make: Callable[[], str]) -> str:
        return noted_digest(name, make, self.note_folders)

    def neighbours(self, key: Key) -> Neighbours:
        return Neighbours(self.folders, _names(key)[0])

    def _search(self, stem: str, key: Key) -> tuple[Layer | None, str]:
        """The current layer, or else why one that is there will not do."""
        reason = ''
        if self._rebuild and not any(path.name.startswith(stem) for path in self._opened):
            return None, 'binarize=True'
        # A rebuilt layer may lie in a later folder, if the first is read-only.
        generations = {folder: _readable_generation(folder, stem) for folder in self.folders}
        for folder, generation in sorted(generations.items(), key=lambda pair: -pair[1]):
            if generation:
                try:
                    return self._open(folder / f'{stem}-{generation}', key), ''
                except NewerFormatError:
                    raise
                except CacheError as error:
                    reason = str(error).rpartition('. ')[0]
                    logger.warning('The cached %s layer of %r is damaged: %s.', key.kind, key.name, reason)
        return None, reason

    def _open(self, path: Path, key: Key) -> Layer:
        layer = Layer(path)
        layer.check_sizes()
        if key.kind in ('counts', 'ids', 'plan'):
            _ = layer.arrays  # Mapped now, so that a shard that does not load is rebuilt.
        # A builder that was killed just after publishing has left its claim.
        Claim.clear(path)
        self._opened[path] = None
        return layer

    def _writable_folder(self, label: str, damage: str) -> Path:
        obstacles: list[str] = []
        for folder in self.folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
            if folder not in self._refusals and folder.is_dir() and os.access(folder, os.W_OK | os.X_OK):
                if obstacles:
                    self._remarks.say(f'{obstacles[0]}, so the cache is in {folder}.')
                return folder
            obstacles.append(self._refusals.get(folder, f'{folder} cannot be written to'))
        remedy = ', on a local disk or NFS. Its layers may then be copied here' if self._refusals else ''
        raise ReadOnlyError(
            f'The layer {label} has to be built ({damage or "it is not cached yet"}), but '
            f'{" and ".join(obstacles)}. Choose another folder with bin={remedy}.'
        )

    def _why(self, key: Key, content: dict[str, Any]) -> str:
        """Why a layer is missing. Warns if the next run is likely to miss it too."""
        neighbours = self.neighbours(key)
        if attributes := neighbours.idle_attributes(content):
            self._remarks.say(
                f'{key.name!r} is cached anew only because its code can reach {", ".join(attributes)}, which an '
                'earlier run had otherwise. If that decides nothing, give the code just the values that it needs, '
                'in place of the whole object, or give that object a cache_key attribute.'
            )
        changed = neighbours.fewest_differences(content['description']) if logger.isEnabledFor(logging.INFO) else []
        return f'it differs from the closest cached one in {", ".join(changed)}' if changed else 'it is not cached yet'


def key_digest(key: Key) -> str:
    return json_digest(key.description)[:32]


def _names(key: Key) -> tuple[str, str]:
    """A layer's label, which those of one field or format share, and its name without a generation."""
    label = f'{key.kind}-{re.sub(r"[^A-Za-z0-9]", "_", key.name)[:40]}'
    return label, f'{label}-{key_digest(key)}'


def _entries_of(folder: Path, stem: str) -> list[tuple[int, bool, bool]]:
    """For each layer of that stem and each claim on one: its generation, if it is a claim, and if it is readable."""
    try:
        matches = [LAYER_NAME.match(name) for name in os.listdir(folder) if name.startswith(stem)]
    except OSError:
        return []
    return [(int(m['generation']), m[0] != m.string, is_readable(folder / m.string)) for m in matches if m]


def _readable_generation(folder: Path, stem: str) -> int:
    entries = _entries_of(folder, stem)
    return max((generation for generation, is_claim, readable in entries if readable and not is_claim), default=0)


def _next_generation(folder: Path, stem: str) -> int:
    """The generation to build or wait for: the one after all layers, and after claims that this user cannot read."""
    entries = _entries_of(folder, stem)
    return 1 + max((generation for generation, is_claim, readable in entries if not (is_claim and readable)), default=0)


def _build_or_wait(target: Path, build: Callable[[DiskStage], dict[str, Any]], content: dict[str, Any]) -> bool:
    """False if the generation went to a user whose files this one cannot read."""
    try:
        while not target.is_dir():
            earlier = Claim.attempts(target)
            if not all(is_readable(attempt.path) for attempt in earlier):
                return False
            if earlier and not earlier[-1].wait_for_owner(target):
                continue
            claim = Claim.take(target, earlier[-1].attempt + 1 if earlier else 1)
            if claim is not None and not target.is_dir():
                _build(claim, earlier, target, build, content)
    except OSError as error:
        if error.errno in DISK_FULL:
            remedy = 'The disk or quota is full. Free some space, or choose another folder with bin=.'
        elif not isinstance(error, BucketDataError) and _is_about(target.parent, error):
            remedy = 'Check that folder, or choose another with bin=.'
        else:
            raise  # From the source, or from the user's own code.
        raise CacheError(f'The cache in {target.parent} could not be built: {error}. {remedy}') from error
    return is_readable(target)


def _is_about(folder: Path, error: OSError) -> bool:
    if error.filename is None:
        return error.errno in (errno.EIO, errno.ESTALE, errno.EROFS)
    return str(error.filename).startswith(str(folder))


def _build(
    claim: Claim,
    earlier: list[Claim],
    target: Path,
    build: Callable[[DiskStage], dict[str, Any]],
    content: dict[str, Any],
) -> None:
    stage = None
    try:
        with claim.heartbeat():
            stage = DiskStage(claim)
            for attempt in reversed(earlier):
                stage.adopt(attempt)
                shutil.rmtree(attempt.path, ignore_errors=True)
            stage.publish(target, {**content, 'meta': build(stage)})
    except BaseException as error:
        replaced = target.is_dir() or any(other.attempt > claim.attempt for other in Claim.attempts(target))
        if isinstance(error, Exception):
            if replaced:
                return  # This process was taken for dead, and its folder removed. It waits like any other.
            if stage is not None:
                stage.discard()
        claim.end(error)
        raise

"""A cache folder: find the layer that a description names, wait for whoever builds it, or build it."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from bucketdata.cache.claim import Claim, lease_seconds
from bucketdata.cache.files import json_digest
from bucketdata.cache.layer import LAYER_NAME, Layer, NewerFormatError
from bucketdata.cache.stage import Stage
from bucketdata.errors import BucketDataError, CacheError
from bucketdata.progress import progress_bar

logger = logging.getLogger(__name__)

Opened = TypeVar('Opened')
BESIDE_SOURCE = '.bucketdata'
_NEIGHBOURS_COMPARED = 64


class ReadOnlyError(CacheError):
    """A layer is missing, and there is nowhere to build it."""


def user_cache_folder() -> Path:
    return Path(os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')) / 'bucketdata'


class Store:
    """Layers are looked for in all `folders`, and built in the first that can be written to.

    A layer is never changed or removed. Rebuilding publishes its next generation, and the highest one is current.
    """

    def __init__(self, folders: Sequence[Path], sources: Sequence[Path], rebuild: bool = False) -> None:
        self.folders = [folder.absolute() for folder in folders]
        self._sources = [str(source.absolute()) for source in sources[:8]]
        self._rebuild = rebuild
        self._rebuilt: set[str] = set()
        self._said_where = False

    def layer(
        self,
        kind: str,
        name: str,
        description: dict[str, Any],
        build: Callable[[Stage], dict[str, Any]],
        load: Callable[[Layer], Opened],
    ) -> Opened:
        """`load` the layer for `description`. If it has to be built, `build` fills a stage and returns its meta."""
        description = json.loads(json.dumps(description))
        label = f'{kind}-{re.sub(r"[^A-Za-z0-9]", "_", name)[:40]}'
        stem = f'{label}-{json_digest(description)[:32]}'
        forced = self._rebuild and stem not in self._rebuilt
        self._rebuilt.add(stem)
        newest = {folder: _newest_generation(folder, stem) for folder in self.folders}
        reason = 'binarize=True' if forced else ''
        for folder, generation in newest.items():
            if generation and not forced:
                try:
                    return _load(folder / f'{stem}-{generation}', load)
                except NewerFormatError:
                    raise
                except CacheError as error:
                    reason = str(error).rpartition('. ')[0]
                    logger.warning('The cached %s layer of %r is damaged: %s.', kind, name, reason)
        folder = self._writable_folder(label, reason)
        target = folder / f'{stem}-{newest[folder] + 1}'
        logger.info(
            'Building the %s layer of %r in %s: %s.', kind, name, target, reason or self._why(label, description)
        )
        content = {'description': description, 'sources': self._sources}
        _build_or_wait(target, lambda stage: {**content, 'meta': build(stage)})
        return _load(target, load)

    def _writable_folder(self, label: str, damage: str) -> Path:
        for folder in self.folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
            if folder.is_dir() and os.access(folder, os.W_OK | os.X_OK):
                if folder != self.folders[0] and not self._said_where:
                    logger.warning('%s cannot be written to, so the cache is in %s.', self.folders[0], folder)
                    self._said_where = True
                return folder
        raise ReadOnlyError(
            f'The layer {label} has to be built ({damage or "it is not cached yet"}), but '
            f'{" and ".join(map(str, self.folders))} cannot be written to. Choose another folder with bin=.'
        )

    def _why(self, label: str, description: dict[str, Any]) -> str:
        """What differs from the most alike of the layers for the same field or format."""
        differences = []
        for folder in self.folders:
            names = [match[0] for match in _layers_in(folder) if match['label'] == label]
            for name in names[:_NEIGHBOURS_COMPARED]:
                with suppress(CacheError):
                    other = Layer(folder / name).manifest['description']
                    differences.append(
                        [key for key in {**description, **other} if description.get(key) != other.get(key)]
                    )
        changed = min(filter(None, differences), key=len, default=None)
        return f'it differs from the closest cached one in {", ".join(changed)}' if changed else 'it is not cached yet'


def _layers_in(folder: Path) -> list[re.Match[str]]:
    try:
        return [match for match in map(LAYER_NAME.fullmatch, os.listdir(folder)) if match]
    except OSError:
        return []


def _newest_generation(folder: Path, stem: str) -> int:
    return max((int(match['generation']) for match in _layers_in(folder) if match['stem'] == stem), default=0)


def _load(path: Path, load: Callable[[Layer], Opened]) -> Opened:
    layer = Layer(path)
    layer.check_sizes()
    opened = load(layer)
    # A builder that was killed just after publishing has left its claim.
    Claim.clear(path)
    return opened


def _build_or_wait(target: Path, build: Callable[[Stage], dict[str, Any]]) -> None:
    try:
        while not target.is_dir():
            earlier = Claim.attempts(target)
            if earlier and not _outlive(earlier[-1], target):
                continue
            claim = Claim.take(target, earlier[-1].attempt + 1 if earlier else 1)
            if claim is not None and not target.is_dir():
                _build(claim, earlier, target, build)
    except BucketDataError:
        raise
    except OSError as error:
        raise CacheError(
            f'The cache in {target.parent} could not be built: {error}. '
            'If the disk or quota is full, free some space or choose another folder with bin=.'
        ) from error


def _outlive(claim: Claim, target: Path) -> bool:
    """Wait for a builder. True if it must be replaced; false if it published, or was replaced by another."""
    if claim.is_over():
        return True  # An error from before this process came may have been put right since.
    logger.info(
        'Waiting for process %s on %s to build %s.', claim.owner().get('pid'), claim.owner().get('host'), target
    )
    pulse, heard, pause = claim.pulse(), time.monotonic(), 0.005
    with progress_bar(f'Waiting for {target.name.rsplit("-", 2)[0]}') as show:
        while not target.is_dir() and claim.path.is_dir():
            if claim.is_over():
                if failure := claim.failure():
                    raise failure
                return True
            if (latest := claim.pulse()) != pulse:
                pulse, heard = latest, time.monotonic()
                show(*pulse.get('progress', (0, None)))
            if time.monotonic() - heard > lease_seconds():
                logger.warning('The builder of %s has been silent for %g s. Replacing it.', target, lease_seconds())
                return True
            time.sleep(pause)
            pause = min(1.3 * pause, 0.25)
    return False


def _build(claim: Claim, earlier: list[Claim], target: Path, build: Callable[[Stage], dict[str, Any]]) -> None:
    stage = None
    try:
        with claim.heartbeat():
            stage = Stage(claim)
            for attempt in reversed(earlier):
                stage.adopt(attempt)
                shutil.rmtree(attempt.path, ignore_errors=True)
            stage.publish(target, build(stage))
    except BaseException as error:
        replaced = target.is_dir() or any(other.attempt > claim.attempt for other in Claim.attempts(target))
        if isinstance(error, Exception):
            if replaced:
                return  # This process was taken for dead, and its folder removed. It waits like any other.
            if stage is not None:
                stage.discard()
        claim.end(error)
        raise

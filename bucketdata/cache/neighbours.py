"""The other layers of one field, format or file, which show why a layer is missing."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from bucketdata.cache.layer import LAYER_NAME, Layer
from bucketdata.errors import CacheError

_MOST_COMPARED = 64


class Neighbours:
    """The layers with that label. They are read only if a question needs them."""

    def __init__(self, folders: Sequence[Path], label: str) -> None:
        self._folders = folders
        self._label = label

    @cached_property
    def layers(self) -> list[Layer]:
        """The sound ones, or some of them where there are many."""
        layers = []
        for folder in self._folders:
            for layer in _labelled(folder, self._label)[:_MOST_COMPARED]:
                with suppress(CacheError):
                    _ = layer.manifest
                    layers.append(layer)
        return layers

    def fewest_differences(self, description: dict[str, Any]) -> list[str]:
        """The entries in which the most alike of them differs."""
        differences = (_differing(description, layer.manifest['description']) for layer in self.layers)
        return min(filter(None, differences), key=len, default=[])

    def idle_attributes(self, content: dict[str, Any]) -> list[str]:
        """The attributes of the user's objects that alone keep one of them from being a hit.

        Its `cache_key` and its answers on a sample are the same, so those attributes may well decide nothing.
        """
        own = content.get('reached', {})
        for layer in self.layers if own else ():
            other = layer.manifest.get('reached', {})
            entries = _differing(content['description'], layer.manifest['description'])
            attributes = [_differing(own[entry], other[entry]) for entry in entries if entry in own and entry in other]
            if entries and len(attributes) == len(entries) and all(attributes):
                return sorted({name for names in attributes for name in names})
        return []


def _labelled(folder: Path, label: str) -> list[Layer]:
    try:
        matches = map(LAYER_NAME.fullmatch, os.listdir(folder))
    except OSError:
        return []
    return [Layer(folder / match[0]) for match in matches if match and match['label'] == label]


def _differing(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [entry for entry in {**first, **second} if first.get(entry) != second.get(entry)]

"""The transform for a `Format` that a user writes."""

from collections.abc import Iterable, Mapping
from typing import Any

from bucketdata.sources.format import Format, gap_after, spell_faithfully
from bucketdata.transforms.keyed import KeyedTransform
from bucketdata.transforms.transform import Slot


class FormatTransform(KeyedTransform):
    """Binds fields to the columns of your own `Format`: `FormatTransform(WordTag(), {'word': WORD, 'tag': TAG})`.

    `targets` lists the columns that a model predicts, by default the last. Lists that are read token by token must be
    equally long unless `aligned=False`. Reader options, given to `Dataset`: `encoding` and `on_error='skip'`.
    """

    def __init__(
        self, format: Format, columns: Mapping[str, Slot], *, targets: Iterable[str] | None = None, aligned: bool = True
    ) -> None:
        if not isinstance(format, Format):
            raise TypeError(f'The first argument must be an instance of your Format; got {format!r}.')
        super().__init__(columns, targets=targets, aligned=aligned)
        self._format = format

    def _spell(self, instance: Any) -> str:
        if not self._format._is_text:
            raise TypeError(f'{self._format.name} reads files only. Pass a path.')
        text = spell_faithfully(self._format, self._cells(instance))
        return text + gap_after(self._format, text.encode()).decode()

"""What the sentences of some formats offer beside their fields. A field of the same name comes first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bucketdata.formats.conll.dependencies import get_arcs, isprojective
from bucketdata.transforms.sentence import Sentence, scratch_copy, set_slot

_HEAD, _DEPREL, _TREE = 6, 7, 2


def _conll_format(sentence: Sentence, arcs: Sequence[Any] | None = None, rels: Sequence[str] | None = None) -> str:
    twin = scratch_copy(sentence)
    for slot, values in ((_HEAD, arcs), (_DEPREL, rels)):
        if values is not None:
            set_slot(twin, slot, values)
    return str(twin)


# By the format's name and the attribute's.
ATTRIBUTES: dict[tuple[str, str], Callable[[Sentence], Any]] = {
    ('conll', 'projective'): lambda sentence: isprojective(get_arcs(sentence.values[_HEAD])),
    ('conll', 'conll_format'): lambda sentence: partial(_conll_format, sentence),
    ('brackets', 'pretty_print'): lambda sentence: sentence.values[_TREE].pretty_print,
}

"""`Request`: what one call of `save` or `writer` is to write."""

from typing import NamedTuple

from bucketdata.building.rows import Rows
from bucketdata.files.outputs import Output


class Request(NamedTuple):
    rows: Rows
    # Those of the rows that `max_len` kept.
    served: Rows
    output: Output
    blank: bool = False
    # Whether the rows were chosen by document, so that the file must show where each one starts.
    by_document: bool = False

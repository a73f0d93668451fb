"""How a batch's sentences are put side by side."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shaping:
    """A row for each sentence or, if `packed`, all of them end to end. That length is rounded up to a `multiple`.

    Where that leaves packed batches only one length, `is_fixed` asks for one size on their further axes too.
    `size_by` are the fields that the budget counts. One with lengths of its own is rounded up by itself.
    """

    multiple: int = 1
    packed: bool = False
    is_fixed: bool = False
    size_by: tuple[str, ...] = ()

    def rounded(self, length: int) -> int:
        return length + -length % self.multiple

"""Serves batches that are not bucketdata's own through a pipeline."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from bucketdata.loading.prefetch import release
from bucketdata.pipeline.running import OpRunner


class PassThrough:
    """A foreign iterable of batches, with the batch ops applied."""

    def __init__(
        self,
        batches: Iterable[Any],
        runner: OpRunner,
        key: tuple[int, int, int],
        steps: int | None,
        only: Collection[str] | None,
    ) -> None:
        self._batches = batches
        self._runner = runner
        self._key = key
        self._steps = steps
        self._only = only
        self._sources: list[Iterator[Any]] = []

    def __len__(self) -> int:
        return len(self._batches) if self._steps is None else self._steps  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        seed, epoch, rank = self._key
        step = 0
        while True:
            first = step
            self._sources.append(source := iter(self._batches))
            for batch in source:
                yield self._chosen(self._runner.run_batch_ops(batch, (seed, epoch, step, rank)))
                step += 1
                if step == self._steps:
                    return
            if self._steps is None:
                return
            if step == first:
                raise ValueError(f'The data ran out after {step} of {self._steps} steps, and cannot start again.')

    def close(self) -> None:
        while self._sources:
            if (source := self._sources.pop()) is not self._batches:
                release(source)

    def _chosen(self, batch: Any) -> Any:
        if self._only is None:
            return batch
        if not isinstance(batch, Mapping) or not set(self._only) <= batch.keys():
            raise ValueError(f'output_keys needs batches that are mappings with the keys {sorted(self._only)}.')
        return {key: value for key, value in batch.items() if key in self._only}

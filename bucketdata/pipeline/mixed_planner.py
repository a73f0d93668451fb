"""A planner whose epochs each draw a quota from every corpus."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.loading.build import Build
from bucketdata.sampling.plan import Plan, PlanSettings, seeded
from bucketdata.sampling.planner import Planner

_CYCLE = 0xC7C1E


class MixedPlanner(Planner):
    """Corpus `c` is `members[c]`, whose indices lie below those of the next. `pattern` lists corpus numbers."""

    def __init__(
        self,
        buckets: Mapping[float, Array],
        build: Build,
        members: Sequence[Array],
        quotas: Sequence[int],
        pattern: Sequence[int] | None,
        n_steps: int | None,
    ) -> None:
        super().__init__(buckets, build.sizes, build, n_steps)
        self._members, self._quotas, self._pattern = members, list(quotas), pattern and list(pattern)
        self._latest: tuple[Any, Plan] | None = None
        self._laps: dict[PlanSettings, int] = {}

    def steps(self, settings: PlanSettings, epoch: int) -> Plan:
        return self.plan(settings, epoch)

    @cached_property
    def data(self) -> dict[str, Any]:
        return {**super().data, 'quotas': self._quotas, 'pattern': self._pattern}

    def lap(self, settings: PlanSettings, epoch: int, lap: int) -> Plan:
        if self._latest is None or self._latest[0] != (settings, epoch, lap):
            laps = self._laps_per_epoch(settings)
            drawn = [self._draw(number, settings, (epoch - 1) * laps + lap) for number in range(len(self._members))]
            self._latest = (settings, epoch, lap), self._arrange(drawn, settings, (epoch, 0, lap), fill=True)
        return self._latest[1]

    def _laps_per_epoch(self, settings: PlanSettings) -> int:
        """An extended epoch takes several stretches of the cycles, and the next goes on after them."""
        if settings.steps is None:
            return 1
        if settings not in self._laps:
            first_lap = self.lap(replace(settings, steps=None), 1, 0)
            self._laps[settings] = -(-settings.steps // max(len(first_lap), 1))
        return self._laps[settings]

    def replan(self, indices: Array, settings: PlanSettings, epoch: int, leg: int) -> Plan:
        drawn = [indices[np.isin(indices, members)] for members in self._members]
        return self._arrange(drawn, settings, (epoch, leg, 0), fill=False)

    def _draw(self, number: int, settings: PlanSettings, stretch: int) -> Array:
        """The next stretch of one fixed cycle, so that nothing repeats before all has come, from any first epoch."""
        members, quota = self._members[number], self._quotas[number]
        cycle = seeded(settings.seed, _CYCLE, number).permutation(members) if settings.shuffle else members
        drawn: Array = cycle[(stretch * quota + np.arange(quota)) % max(len(cycle), 1)]
        return drawn

    def _arrange(self, drawn: list[Array], settings: PlanSettings, key: tuple[int, ...], fill: bool) -> Plan:
        if not self._pattern:
            return self.lay_out(np.concatenate(drawn), settings).draw(*key)
        turns = Counter(self._pattern)
        layouts = [self.lay_out(indices, settings) for indices in drawn]
        rounds = max(-(-len(layouts[number].starts) // count) for number, count in turns.items())
        if fill:
            # To keep both the pattern and the proportions, a corpus that would run out gets smaller batches.
            layouts = [self.lay_out(indices, settings, rounds * turns[n]) for n, indices in enumerate(drawn)]
        plans = [layout.draw(*key, number) for number, layout in enumerate(layouts)]
        corpus_at = np.tile(self._pattern, rounds)
        places = np.concatenate([np.flatnonzero(corpus_at == number)[: len(plan)] for number, plan in enumerate(plans)])
        plan = Plan.join(plans).select(np.argsort(places))
        return plan if settings.even else plan.compacted()

"""A place in a run, and the state dict that stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from bucketdata.errors import StateError
from bucketdata.sampling.settings import PlanSettings

STATE_FORMAT = 1


@dataclass
class Leg:
    """The steps of one epoch that were taken under one set of settings."""

    settings: PlanSettings
    steps: int = 0


@dataclass
class Position:
    """Each leg after the first follows a plan of the sentences that the earlier legs left."""

    epoch: int
    legs: list[Leg] = field(default_factory=list)

    def to_state(self, data: Mapping[str, Any]) -> dict[str, Any]:
        legs = [asdict(leg) for leg in self.legs if leg.steps]
        return {'format': STATE_FORMAT, 'data': dict(data), 'epoch': self.epoch, 'legs': legs}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], data: Mapping[str, Any]) -> Position:
        try:
            if state['format'] != STATE_FORMAT:
                raise StateError(
                    f'The loader state has format {state["format"]!r}, and this release reads format '
                    f'{STATE_FORMAT}. Upgrade bucketdata.'
                )
            if state['data'] != data:
                raise StateError(
                    f'The loader state is from other data.\n  state:  {state["data"]}\n  loader: {dict(data)}\n'
                    'Resume with the same corpus, max_len, n_buckets and size_by, or start an epoch with set_epoch().'
                )
            legs = [Leg(PlanSettings(**leg['settings']), int(leg['steps'])) for leg in state['legs']]
            return cls(int(state['epoch']), legs)
        except (KeyError, TypeError) as error:
            raise StateError(f'This is not what loader.state_dict() returns: {error!r}.') from error

"""A position in a run, and the state dict that stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from bucketdata.errors import StateError
from bucketdata.sampling.plan import NEWER_SETTINGS, PlanSettings
from bucketdata.support.checksums import goes_beyond_text, may_be_same

STATE_FORMAT = 3


class Leg(NamedTuple):
    """The steps of one epoch that were taken under one set of settings."""

    settings: PlanSettings
    steps: int = 0


@dataclass(frozen=True)
class Cursor:
    """Each leg after the first follows a plan of the sentences that the earlier legs left.

    `is_over` marks the end of an epoch in whose last step some ranks have no batch. Their passes end while the others
    take that step, so the state names the next epoch on all of them.
    """

    epoch: int
    legs: tuple[Leg, ...] = ()
    is_over: bool = False

    def after(self, steps: int) -> Cursor:
        """So many steps further along the last leg."""
        *earlier, (settings, done) = self.legs
        return Cursor(self.epoch, (*earlier, Leg(settings, done + steps)), self.is_over)

    def to_state(self, data: Mapping[str, Any]) -> dict[str, Any]:
        legs: list[dict[str, Any]] = [
            {'settings': settings.to_state(), 'steps': steps} for settings, steps in self.legs if steps
        ]
        position = (
            {'epoch': self.epoch + 1, 'legs': [], 'ended': legs}
            if self.is_over
            else {'epoch': self.epoch, 'legs': legs}
        )
        # A state is written in the lowest format that holds it, which earlier releases may read too.
        has_newer_settings = any(leg['settings'].keys() & NEWER_SETTINGS for leg in legs)
        version = 3 if goes_beyond_text(data['content']) else 2 if has_newer_settings else 1
        return {'format': version, 'data': dict(data), **position}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], data: Mapping[str, Any]) -> Cursor:
        try:
            if state['format'] not in range(1, STATE_FORMAT + 1):
                raise StateError(
                    f'The loader state has format {state["format"]!r}, and this release reads up to '
                    f'{STATE_FORMAT}. Upgrade bucketdata.'
                )
            is_same_content = may_be_same(state['data']['content'], data['content'])
            if not is_same_content or {**state['data'], 'content': data['content']} != data:
                raise StateError(
                    f'The loader state is from other data.\n  state:  {state["data"]}\n  loader: {dict(data)}\n'
                    'Resume with the same corpus, max_len, n_buckets and size_by, or start an epoch with set_epoch().'
                )
            is_over = 'ended' in state
            saved = state['ended' if is_over else 'legs']
            legs = tuple(Leg(PlanSettings.from_state(leg['settings']), int(leg['steps'])) for leg in saved)
            return cls(int(state['epoch']) - is_over, legs, is_over)
        except (KeyError, TypeError) as error:
            raise StateError(f'This is not what loader.state_dict() returns: {error!r}.') from error

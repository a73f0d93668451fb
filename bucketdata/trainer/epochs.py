"""Fits the Trainer's loop, whose epochs are all of one length, to a loader whose epochs need not be."""

import copy
import math
import sys
from collections.abc import Callable
from typing import Any

from bucketdata.sampling.sampler import Sampler
from bucketdata.trainer.extras import Callback


class Epochs(Callback):  # type: ignore[misc]
    """The Trainer is told that an epoch outlasts the run. This callback ends each in time, and sets `state.epoch`.

    It must be the first callback, so that the others see the right epoch. The sampler must stand where it did after
    `first_step` steps, even if another number of ranks took those. `on_begin` is called once the Trainer has read any
    checkpoint's state.
    """

    def __init__(self, sampler: Sampler, args: Any, first_step: int, on_begin: Callable[[], Any]) -> None:
        self._sampler = sampler
        self._accumulate: int = args.gradient_accumulation_steps
        self._on_begin = on_begin
        self._begin_epoch()
        if args.max_steps > 0:
            self.max_steps: int = args.max_steps
            self._n_epochs = sys.maxsize
        else:
            self.max_steps = first_step + self._steps_until(args.num_train_epochs)
            self._n_epochs = math.ceil(args.num_train_epochs)
        self.n_epochs_left = self._n_epochs - self._epoch if first_step < self.max_steps else 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        state.num_train_epochs = self._n_epochs
        self._on_begin()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._begin_epoch()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._n_left -= 1
        state.epoch = self._epoch + 1 - self._n_left / self.n_steps
        control.should_epoch_stop = not self._n_left

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # The Trainer averages the loss over the ranks only when it logs. Without a last log, the steps since the one
        # before would enter `train_loss` with one rank's loss alone.
        control.should_log |= control.should_training_stop and args.world_size > 1

    def _begin_epoch(self) -> None:
        # The Trainer counts epochs from 0, and loaders from 1.
        self._epoch = self._sampler.epoch - 1
        self._n_left = math.ceil(self._sampler._steps_left() / self._accumulate)
        self.n_steps = max(self._steps_of(self._epoch), self._n_left)

    def _steps_of(self, epoch: int) -> int:
        """The optimizer's steps in a whole epoch. A mixture's epochs may differ in length."""
        sampler = copy.copy(self._sampler)
        sampler.set_epoch(epoch + 1)
        return math.ceil(len(sampler) / self._accumulate)

    def _steps_until(self, n_epochs: float) -> int:
        """The steps from here until `n_epochs` are done, which may be a fraction such as 2.5."""
        total = 0
        for epoch in range(self._epoch, math.ceil(n_epochs)):
            whole = self._steps_of(epoch)
            n_left_out = whole - math.ceil(min(n_epochs - epoch, 1) * whole)
            total += max((self._n_left if epoch == self._epoch else whole) - n_left_out, 0)
        return total

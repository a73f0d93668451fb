"""`enable_jit_checkpoint`: a checkpoint on SIGTERM.

The Trainer's own callback acts on a timer in each rank. So its ranks may save different steps, or in the middle of one.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bucketdata.trainer.extras import Callback


class Preemption(Callback):  # type: ignore[misc]
    """Once any rank has had the signal, all save and stop at the end of the step. It must be the last callback."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_signalled = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = signal.signal(signal.SIGTERM, self._note_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        n_signalled = self._trainer.accelerator.reduce(torch.tensor(int(self._is_signalled), device=args.device), 'sum')
        if n_signalled:
            self._trainer.preempted = True
            control.should_save = True
            control.should_training_stop = True
            # An evaluation would come before the checkpoint, and there may be only seconds left.
            control.should_evaluate = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._trainer.preempted:
            control.should_save = False
            control.should_evaluate = False
            # The Trainer takes the run for finished, and with save_total_limit=1 would keep only the best checkpoint.
            state.best_model_checkpoint = None

    def _note_signal(self, number: int, frame: Any) -> None:
        self._is_signalled = True

"""The packages of the `trainer` extra."""

from typing import TYPE_CHECKING, Any

from bucketdata.support.checks import import_extra

accelerate = import_extra('accelerate', 'trainer')
transformers = import_extra('transformers', 'trainer')

Trainer: Any = object if TYPE_CHECKING else transformers.Trainer
Callback: Any = object if TYPE_CHECKING else transformers.TrainerCallback

"""`BucketTrainer`: the Hugging Face `Trainer` on token-budget batches. It needs the `trainer` extra."""

from bucketdata.trainer.trainer import BucketTrainer

__all__ = ['BucketTrainer']

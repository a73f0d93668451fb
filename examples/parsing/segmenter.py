"""A small model that finds the tokens and the sentences of raw text, by a label for each character."""

import torch
from model import BiLSTM
from torch import Tensor, nn

from bucketdata import Batch, Field, LabelField, Segments

N_BREAKS = 5


def make_segments() -> Segments:
    return Segments(Field('chars', pad='<pad>', unk='<unk>'), LabelField('breaks', range(N_BREAKS)))


class Segmenter(nn.Module):
    def __init__(self, segments: Segments, n_embed: int = 32, n_hidden: int = 96) -> None:
        super().__init__()
        self.chars = nn.Embedding(len(segments.CHAR.vocab), n_embed, padding_idx=segments.CHAR.pad_index)
        self.window = nn.Conv1d(n_embed, n_hidden, kernel_size=5, padding='same')
        self.lstm = BiLSTM(n_hidden, n_hidden)
        self.classify = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(3 * n_hidden, n_hidden), nn.ReLU(), nn.Linear(n_hidden, N_BREAKS)
        )

    def forward(self, batch: Batch) -> Tensor:
        """The loss, summed over the characters."""
        return nn.functional.cross_entropy(self.score(batch).mT, batch.fields['breaks'], reduction='sum')

    def score(self, batch: Batch) -> Tensor:
        """[B, characters, breaks]."""
        x = self.window(self.chars(batch.fields['chars']).mT).mT.relu()
        return self.classify(torch.cat((x, *self.lstm(x, batch.lens)), dim=-1))

"""Draws the tutorial's picture from real batches of the sample treebank: `python -m docs.picture`."""

from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from bucketdata import Batch, CoNLL, Dataset, Field

SAMPLE = Path(__file__).parent.parent / 'examples/parsing/sample/train.conllu'
BUDGET, N_SENTENCES, MARGIN = 80, 40, 5
WAYS = {'Padded at random': {}, 'Bucketed': {'n_buckets': 4}, 'Packed': {'packed': True}}


def sentences_by_cell(batch: Batch) -> torch.Tensor:
    """The batch's tensor as rows, with each token's sentence in place of its id, and -1 for padding."""
    if batch.packing is None:
        return torch.where(batch.mask, batch.indices[:, None], -1)
    return batch.indices[batch.packing.segments][None]


def draw(path: Path) -> None:
    words = Field('words', pad='<pad>')
    data = Dataset(CoNLL(FORM=words), SAMPLE).select(range(N_SENTENCES))
    words.build(data)
    figure = Figure(figsize=(10, 4.5), layout='constrained')
    axes, left, colours = figure.subplots(), 0, colormaps['turbo'].resampled(N_SENTENCES + 4)
    for title, options in WAYS.items():
        grids = list(map(sentences_by_cell, data.build(BUDGET, shuffle=True, device='cpu', **options).loader))
        padding = sum(int((grid < 0).sum()) for grid in grids) / sum(grid.numel() for grid in grids)
        axes.text(left, -1.5, f'{title}\n{len(grids)} batches, {padding:.0%} padding')
        top = 0
        for grid in grids:
            for row, cells in enumerate(grid.tolist(), top):
                for column, sentence in enumerate(cells, left):
                    # Neighbouring numbers get distant colours.
                    colour = '#dddddd' if sentence < 0 else colours(2 + 7 * sentence % N_SENTENCES)
                    axes.add_patch(Rectangle((column, row), 1, 1, facecolor=colour, edgecolor='white', linewidth=0.4))
            axes.add_patch(Rectangle((left, top), grid.shape[1], len(grid), fill=False, linewidth=0.8))
            top += len(grid) + 1
        left += max(grid.shape[1] for grid in grids) + MARGIN
    axes.set(aspect='equal', xmargin=0.01, ymargin=0.01)
    axes.autoscale_view()
    axes.invert_yaxis()
    axes.set_axis_off()
    figure.savefig(path, dpi=110, bbox_inches='tight')


if __name__ == '__main__':
    draw(Path(__file__).with_name('batches.png'))

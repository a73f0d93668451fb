"""Runs a model over a dataset, on all ranks, to score it or to write its predictions."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from decoding import best_tree
from model import BiaffineParser
from running import sum_over_ranks
from segmenter import Segmenter

from bucketdata import Batch, Dataset, Vocab


@torch.no_grad()
def parse(model: BiaffineParser, batch: Batch, relations: Vocab) -> dict[str, list[list[Any]]]:
    """For each target, each sentence's values."""
    mask = model.word_mask(batch)
    lens = mask.sum(1).tolist()
    to_tag, to_parse = model.encoder(batch)
    arc_scores, dependents, heads = model.score_arcs(to_parse, batch)
    trees = [best_tree(scores[: n + 1, : n + 1]) for scores, n in zip(arc_scores.cpu().numpy(), lens, strict=True)]
    arcs = torch.zeros_like(mask, dtype=torch.long)
    arcs[mask] = torch.tensor([head for tree in trees for head in tree], device=mask.device)
    rel_scores = model.score_rels(dependents, heads, arcs, mask)
    if 'root' in relations:
        rel_scores[:, relations['root']] = torch.where(arcs[mask] == 0, torch.inf, -torch.inf)
    # Id 0 is `bos`, which is no relation.
    rels = rel_scores[:, 1:].argmax(-1) + 1
    tags = {name: model.tags[name].decode(tag(to_tag[:, 1:]).argmax(-1), lens) for name, tag in model.taggers.items()}
    return {'arcs': trees, 'rels': [relations[ids.tolist()] for ids in rels.split(lens)], **tags}


def parse_dataset(model: BiaffineParser, dataset: Dataset, output: Path | None) -> tuple[float, float] | None:
    """Parse every sentence once. Returns UAS and LAS if the data has heads.

    As in the CoNLL 2018 shared task, punctuation counts and relation subtypes do not.
    """
    model.eval()
    total = attached = labelled = 0
    with dataset.writer(output, blank=True) if output else nullcontext() as writer:
        for batch in dataset.loader:
            predicted = parse(model, batch, dataset.transform.DEPREL.vocab)
            for sentence, *guesses in zip(batch.sentences, predicted['arcs'], predicted['rels'], strict=True):
                for gold_head, gold_rel, head, rel in zip(sentence.arcs, sentence.rels, *guesses, strict=True):
                    total += gold_head != '_'
                    attached += gold_head == str(head)
                    labelled += gold_head == str(head) and gold_rel.split(':')[0] == rel.split(':')[0]
            if writer:
                for name, values in predicted.items():
                    setattr(batch, name, values)
                writer.write(batch)
    total, attached, labelled = sum_over_ranks([total, attached, labelled], next(model.parameters()).device)
    return (100 * attached / total, 100 * labelled / total) if total else None


@torch.no_grad()
def segment_dataset(model: Segmenter, dataset: Dataset, output: Path) -> None:
    model.eval()
    with dataset.writer(output) as writer:
        for batch in dataset.loader:
            batch.breaks = dataset.transform.BREAK.decode(model.score(batch).argmax(-1), batch.lens)
            writer.write(batch)


@torch.no_grad()
def score_breaks(model: Segmenter, dataset: Dataset) -> float:
    """The F1 of the characters at which anything ends."""
    model.eval()
    n_right = n_breaks = 0
    for batch in dataset.loader:
        gold = batch.fields['breaks'][batch.mask]
        found = model.score(batch).argmax(-1)[batch.mask]
        n_right += int(((found == gold) & (gold > 0)).sum())
        n_breaks += int((gold > 0).sum() + (found > 0).sum())
    n_right, n_breaks = sum_over_ranks([n_right, n_breaks], next(model.parameters()).device)
    return 200 * n_right / max(n_breaks, 1)

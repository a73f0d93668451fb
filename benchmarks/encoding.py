"""Model-ready tensors with aligned labels, beside `datasets.map` with transformers' collator, on the same batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from benchmarks.epochs import STAGES, Mapped, by_batch, timed_epochs
from benchmarks.harness import Run, Side, ewt, side_by_side
from benchmarks.peers import read_columns
from benchmarks.tables import print_ratios
from benchmarks.workload import BUDGET, N_BUCKETS
from bucketdata import CoNLL, Dataset, LabelField, TransformerTokenizer

MODEL = 'google-bert/bert-base-cased'
INPUTS = ('input_ids', 'token_type_ids', 'attention_mask')
# Each batch's rows. A peer is given ours for nothing.
Plan = list[list[int]]


def inputs_of(encoded: Mapping[str, Any]) -> list[Any]:
    return [encoded[name] for name in INPUTS]


def collated(table: Any, collator: Any, plan: Plan) -> Mapped:
    def collate(rows: list[int]) -> list[Any]:
        batch = collator(table.__getitems__(rows))
        return [*inputs_of(batch), batch['labels']]

    return Mapped(collate, plan)


def plan_of(dataset: Dataset) -> Plan:
    return [list(rows) for rows in dataset.loader.batch_sampler]


def built(tokenizer: TransformerTokenizer) -> Dataset:
    tags = LabelField('tags')
    dataset = Dataset(CoNLL(FORM=tokenizer.encoder('pieces'), UPOS=tags, targets=['UPOS']), ewt())
    tags.build(dataset)
    return dataset.build(BUDGET, N_BUCKETS)


def ours() -> Run:
    def aligned(batch: Any) -> list[Any]:
        pieces, tags = batch
        return [*inputs_of(pieces), pieces.to_pieces(tags)]

    tokenizer = TransformerTokenizer(MODEL)
    return timed_epochs(lambda: Mapped(aligned, built(tokenizer).loader), by_batch)


def peer(plan: Plan) -> Run:
    """It reads the file as the other peers do."""
    import datasets
    from transformers import AutoTokenizer, DataCollatorForTokenClassification

    def encode(rows: dict[str, Any]) -> Any:
        encoded = tokenizer(rows['words'], is_split_into_words=True)
        labels = []
        for row, tags in enumerate(rows['tags']):
            words = encoded.word_ids(row)
            pairs = zip(words, [None, *words], strict=False)
            labels.append([-100 if word in (None, before) else tags[word] for word, before in pairs])
        return {**encoded, 'labels': labels}

    def make_loader() -> Mapped:
        read = read_columns(ewt())
        ids = {tag: index for index, tag in enumerate(sorted({tag for tags in read['upos'] for tag in tags}))}
        columns = {'words': read['form'], 'tags': [[ids[tag] for tag in tags] for tags in read['upos']]}
        table = datasets.Dataset.from_dict(columns).map(encode, batched=True, remove_columns=list(columns))
        return collated(table, DataCollatorForTokenClassification(tokenizer), plan)

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return timed_epochs(make_loader, by_batch)


def encoding(repeats: int) -> None:
    plan = plan_of(built(TransformerTokenizer(MODEL)))
    sides = {'bucketdata': Side(ours), 'datasets and the collator': Side(peer, plan)}
    print_ratios('EWT train as pieces with aligned tags', side_by_side(sides, repeats), STAGES)

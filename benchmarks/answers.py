"""Exact match on XQuAD, with the answers that `AnswerField` decodes and with those of the tokenizer's own windows."""

from __future__ import annotations

import string
from typing import Any

import torch

from benchmarks.harness import corpus
from benchmarks.tables import print_table
from bucketdata import AnswerField, Dataset, JSONLines, TransformerTokenizer

READER = 'distilbert/distilbert-base-cased-distilled-squad'


def normalized(answer: str) -> list[str]:
    """As SQuAD's scorer compares answers."""
    words = ''.join(each for each in answer.lower() if each not in string.punctuation).split()
    return [word for word in words if word not in ('a', 'an', 'the')]


def best_in_own_windows(model: Any, tokenizer: Any, question: str, context: str, **windows: int) -> tuple[int, int]:
    options = {'truncation': 'only_second', 'return_overflowing_tokens': True, 'return_offsets_mapping': True}
    encoded = tokenizer(question, context, padding=True, return_tensors='pt', **options, **windows)
    output = model(encoded['input_ids'], encoded['attention_mask'])
    is_context = torch.tensor([[each == 1 for each in row.sequence_ids] for row in encoded.encodings])
    sums = output.start_logits[:, :, None] + output.end_logits[:, None, :]
    sums = sums.masked_fill(~(is_context[:, :, None] & is_context[:, None, :]).triu(), -torch.inf)
    row, first, last = torch.unravel_index(sums.argmax(), sums.shape)
    return int(encoded['offset_mapping'][row, first, 0]), int(encoded['offset_mapping'][row, last, 1])


@torch.no_grad()
def answers(repeats: int) -> None:
    """One run, since nothing in it is random."""
    from transformers import AutoModelForQuestionAnswering

    model = AutoModelForQuestionAnswering.from_pretrained(READER)
    tokenizer = TransformerTokenizer(READER)
    table = []
    for max_pieces, stride in ((384, 128), (96, 32)):
        passage = tokenizer.encoder('passage', after='question', max_pieces=max_pieces, stride=stride)
        field = AnswerField('answers', passage)
        transform = JSONLines({'context': passage, 'answers': field})
        data = Dataset(transform, corpus('records/xquad/xquad.en.json'), records='data.paragraphs.qas')
        n_right = [0, 0]
        for batch in data.build(4000, 8, device='cpu').loader:
            output = model(**batch[0])
            found = field.decode(output.start_logits, output.end_logits, batch[0])
            for sentence, own in zip(batch.sentences, found, strict=True):
                context, question = sentence.values[0], sentence.values[2]
                theirs = best_in_own_windows(
                    model, tokenizer.tokenizer, question, context, max_length=max_pieces, stride=stride
                )
                for number, span in enumerate((own, theirs)):
                    n_right[number] += normalized(context[slice(*span)]) == normalized(sentence.answers[0]['text'])
        table.append([max_pieces, stride, *(f'{100 * each / len(data):.2f}' for each in n_right)])
    print_table('Exact match on XQuAD', ['max_pieces', 'stride', 'bucketdata', "the tokenizer's windows"], table)

"""The three jobs of "time to train", each as bucketdata reads it and as `datasets` does. Weights are random."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import corpus

BERT = 'google-bert/bert-base-cased'
SMOL = 'HuggingFaceTB/SmolLM2-135M-Instruct'
# On the CPU. The GPU trains BERT-base and SmolLM2-135M at their own sizes.
SMALL = {'hidden_size': 128, 'num_hidden_layers': 2, 'num_attention_heads': 2, 'intermediate_size': 512}
SMALL_VOCABULARY = 4096


@dataclass
class Task:
    """`ours` and `theirs` read the file. `theirs` takes a folder for its cache, and its examples are for `collator`."""

    title: str
    tokenizer: Any
    model: Any
    ours: Callable[[], Any]
    theirs: Callable[[str], Any]
    collator: Any
    # The file of a chat, for TRL.
    chats: str | None = None


def tagging(is_small: bool) -> Task:
    import datasets
    import transformers

    from bucketdata import Columns, Dataset, LabelField, TransformerTokenizer

    path = corpus('columns/wnut17/wnut17train.conll')
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)

    def ours() -> Any:
        tags = LabelField('tags')
        data = Dataset(Columns({0: TransformerTokenizer(tokenizer).encoder('pieces'), 1: tags}), path)
        tags.build(data)
        return data

    def theirs(cache: str) -> Any:
        sentences: list[list[list[str]]] = [[]]
        for line in Path(path).read_text(encoding='utf-8').split('\n'):
            if line.strip():
                sentences[-1].append(line.split('\t'))
            elif sentences[-1]:
                sentences.append([])
        words, tags = ([[cells[n] for cells in each] for each in sentences if each] for n in (0, 1))
        ids = {tag: index for index, tag in enumerate(sorted({tag for each in tags for tag in each}))}

        def aligned(examples: dict[str, Any]) -> Any:
            encoded = tokenizer(examples['words'], is_split_into_words=True)
            encoded['labels'] = []
            for number, own in enumerate(examples['tags']):
                places = encoded.word_ids(number)
                pairs = zip(places, [None, *places], strict=False)
                encoded['labels'].append([-100 if word in (None, last) else ids[own[word]] for word, last in pairs])
            return encoded

        data = datasets.Dataset.from_dict({'words': words, 'tags': tags})
        return data.map(aligned, batched=True, remove_columns=data.column_names)

    model = _bert(transformers.BertForTokenClassification, tokenizer, 13, is_small)
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    return Task('Tagging, WNUT 17', tokenizer, model, ours, theirs, collator)


def classification(is_small: bool) -> Task:
    import datasets
    import transformers

    from bucketdata import CSV, Dataset, LabelField, TransformerTokenizer

    path = corpus('records/nusaparagraph/nusa_alinea-topic-mak-valid.csv')
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)

    def ours() -> Any:
        label = LabelField('label')
        text = TransformerTokenizer(tokenizer).encoder('pieces', truncate=True)
        data = Dataset(CSV({'text': text, 'label': label}), path)
        label.build(data)
        return data

    def theirs(cache: str) -> Any:
        data = datasets.Dataset.from_csv(path, cache_dir=cache)
        ids = {label: index for index, label in enumerate(sorted(data.unique('label')))}

        def encoded(examples: dict[str, Any]) -> Any:
            return {**tokenizer(examples['text'], truncation=True), 'labels': [ids[each] for each in examples['label']]}

        return data.map(encoded, batched=True, remove_columns=data.column_names)

    model = _bert(transformers.BertForSequenceClassification, tokenizer, 8, is_small)
    collator = transformers.DataCollatorWithPadding(tokenizer)
    return Task('Classification, NusaParagraph', tokenizer, model, ours, theirs, collator)


def chat(is_small: bool) -> Task:
    import datasets
    import transformers
    from trl.chat_template_utils import get_training_chat_template

    from bucketdata import Dataset, JSONLines, TransformerTokenizer

    path = corpus('records/gsm8k-chat/chat_train.jsonl')
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    config = transformers.AutoConfig.from_pretrained(SMOL, dtype='float32')
    if is_small:
        # With all 49,152 pieces, a model this small would spend nearly all its time on their logits.
        lines = Path(path).read_text(encoding='utf-8').splitlines()
        texts = [f'{turn["role"]}\n{turn["content"]}' for line in lines for turn in json.loads(line)['messages']]
        tokenizer = tokenizer.train_new_from_iterator(texts, SMALL_VOCABULARY, show_progress=False)
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer), num_key_value_heads=1, tie_word_embeddings=True, **SMALL
        )
    marked = get_training_chat_template(tokenizer)

    def ours() -> Any:
        encoder = TransformerTokenizer(tokenizer).encoder('chat', predict='assistant')
        return Dataset(JSONLines({'messages': encoder}), path)

    def encoded(examples: dict[str, Any]) -> Any:
        result = tokenizer.apply_chat_template(
            examples['messages'], chat_template=marked, return_assistant_tokens_mask=True
        )
        pairs = zip(result['input_ids'], result.pop('assistant_masks'), strict=True)
        labels = [[piece if is_own else -100 for piece, is_own in zip(*pair, strict=True)] for pair in pairs]
        return {**result, 'labels': labels}

    def theirs(cache: str) -> Any:
        return datasets.Dataset.from_json(path, cache_dir=cache).map(encoded, batched=True, remove_columns='messages')

    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return Task('Chat, GSM8K', tokenizer, transformers.LlamaForCausalLM(config), ours, theirs, collator, path)


def _bert(head: Any, tokenizer: Any, n_labels: int, is_small: bool) -> Any:
    return head(head.config_class(vocab_size=len(tokenizer), num_labels=n_labels, **(SMALL if is_small else {})))


TASKS = (tagging, classification, chat)

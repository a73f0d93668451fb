"""Fine-tune a transformer to tag named entities. Run it again with the same --out to resume, on any number of ranks."""

import argparse
from pathlib import Path

import torch
from seqeval.metrics import f1_score
from transformers import AutoModelForTokenClassification, EvalPrediction, TrainingArguments, set_seed

from bucketdata import Columns, Dataset, LabelField, TransformerTokenizer
from bucketdata.trainer import BucketTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--train', required=True, help='a word and its BIO tag to a line, as in WNUT 17')
parser.add_argument('--dev', required=True, help='the file to score, and to write back with the predicted tags')
parser.add_argument('--out', type=Path, default=Path('runs/tagger'), help='the folder for checkpoints and predictions')
parser.add_argument('--model', default='distilbert/distilbert-base-uncased')
parser.add_argument('--epochs', type=float, default=3)
parser.add_argument('--batch-size', type=int, default=512, help='pieces for each rank')
parser.add_argument('--lr', type=float, default=1e-4)
parser.add_argument('--save-steps', type=int, default=200)
args = parser.parse_args()

tokenizer, TAG = TransformerTokenizer(args.model), LabelField('tags')
transform = Columns({0: tokenizer.encoder('pieces'), -1: TAG})
train, dev = Dataset(transform, args.train), Dataset(transform, args.dev)
TAG.build([train, dev])


def span_f1(output: EvalPrediction) -> dict[str, float]:
    gold = TAG.decode(output.label_ids)
    return {'f1': 100 * f1_score(gold, TAG.decode(output.predictions.argmax(-1), [len(tags) for tags in gold]))}


set_seed(1)
trainer = BucketTrainer(
    AutoModelForTokenClassification.from_pretrained(
        args.model, id2label=TAG.id2label, label2id=TAG.label2id, ignore_mismatched_sizes=True
    ),
    TrainingArguments(
        str(args.out),
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        warmup_steps=0.1,
        eval_strategy='epoch',
        save_steps=args.save_steps,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=train.build(args.batch_size, n_buckets=8, shuffle=True),
    eval_dataset=dev.build(4 * args.batch_size, n_buckets=8),
    processing_class=tokenizer.tokenizer,
    compute_metrics=span_f1,
)
trainer.train(resume_from_checkpoint=any(args.out.glob('checkpoint-*/trainer_state.json')))
trainer.save_model()

output = trainer.predict(dev)
if trainer.is_world_process_zero():
    for sentence, tags in zip(dev, TAG.decode(output.predictions.argmax(-1), [len(each) for each in dev]), strict=True):
        sentence.tags = tags
    dev.save(args.out / 'predicted.conll')
    print(f'Span F1 {output.metrics["test_f1"]:.2f}. The predictions are in {args.out / "predicted.conll"}.')

"""Time to train: from the file to the end of one epoch, with as many steps on every side."""

from __future__ import annotations

import contextlib
import copy
import gc
import io
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from benchmarks.harness import Results
from benchmarks.tables import median, print_table, spread
from benchmarks.training_tasks import TASKS, Task

BUDGETS = (1024, 2048, 4096, 8192)
PACKED = 'bucketdata, packed'
FLOOR = 'floor'
# Trains a model, with a folder for its files. It returns the steps, the mean loss, and what the model was given.
Side = Callable[[Any, str], tuple[int, float, Any]]


def training(repeats: int) -> None:
    for make_task in TASKS:
        time_to_train(make_task(is_small=True), 'cpu', repeats)


def training_on_gpu(repeats: int) -> None:
    if not torch.cuda.is_available():
        print('\nTraining on a GPU needs a CUDA device, and was not run.')
        return
    for make_task in TASKS:
        time_to_train(make_task(is_small=False), 'cuda', repeats)


def time_to_train(task: Task, device: str, repeats: int, budgets: Sequence[int] = BUDGETS) -> None:
    """The sides take turns in one process, after an epoch each to warm up."""
    import datasets

    datasets.disable_progress_bars()
    task.model.to(device)
    by_budget = {budget: _sides(task, device, budget) for budget in budgets}
    for side in by_budget[budgets[-1]].values():
        _timed(side, task)
    results: dict[int, Results] = {budget: {name: [] for name in sides} for budget, sides in by_budget.items()}
    for _ in range(repeats):
        for budget, sides in by_budget.items():
            for name, side in sides.items():
                results[budget][name].append(_timed(side, task))
    for own in results.values():
        _check(own)
    rows = ([name, *(_cell(own, name) for own in results.values())] for name in results[budgets[0]])
    header = [f'{budget:,} ({own[PACKED][0]["steps"]} steps)' for budget, own in results.items()]
    place = 'the CPU' if device == 'cpu' else torch.cuda.get_device_name()
    print_table(f'{task.title}, on {place}: seconds, and as a multiple of packed', ['budget', *header], rows)


def _cell(results: Results, name: str) -> str:
    ratio = median(results[name], 'seconds') / median(results[PACKED], 'seconds')
    return spread(results[name], 'seconds') + ('' if name == PACKED else f' {ratio:.2f} ×')


def _check(results: Results) -> None:
    """All must have had the same pieces and labels, in no more steps than we took."""
    ours = results[PACKED][0]
    for name, runs in results.items():
        for run in runs:
            is_same = name.startswith(FLOOR) or run['given'] == ours['given']
            if not is_same or not 0.7 * ours['steps'] <= run['steps'] <= 1.1 * ours['steps'] or not run['loss'] > 0:
                raise SystemExit(f'{name} did other work than bucketdata: {run} against {ours}.')


def _timed(side: Side, task: Task) -> dict[str, Any]:
    model = copy.deepcopy(task.model)
    gc.collect()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        steps, loss, given = side(model, folder)
        return {'seconds': time.perf_counter() - started, 'steps': steps, 'loss': loss, 'given': given}


def _sides(task: Task, device: str, budget: int) -> dict[str, Side]:
    import transformers

    from bucketdata.trainer import BucketTrainer

    data = task.ours()
    batches = list(data.build(budget, shuffle=True, packed=True, device='cpu').loader)
    n_steps = len(batches)
    batch_size = math.ceil(len(data) / n_steps)
    common = {'use_cpu': device == 'cpu', 'bf16': device == 'cuda', 'num_train_epochs': 1, 'save_strategy': 'no'}
    common |= {'disable_tqdm': True, 'logging_strategy': 'no', 'learning_rate': 5e-5}

    def ours(options: dict[str, Any], model: Any, folder: str) -> Any:
        built = task.ours().build(shuffle=True, **options)
        return _trained(BucketTrainer, task, model, transformers.TrainingArguments(folder, **common), built)

    def stock(strategy: str, model: Any, folder: str) -> Any:
        args = transformers.TrainingArguments(folder, batch_size, train_sampling_strategy=strategy, **common)
        return _trained(transformers.Trainer, task, model, args, task.theirs(folder), data_collator=task.collator)

    def sft(options: dict[str, Any], model: Any, folder: str) -> Any:
        import datasets
        import trl

        args = trl.SFTConfig(folder, assistant_only_loss=True, activation_checkpointing=False, **common, **options)
        chats = datasets.Dataset.from_json(task.chats, cache_dir=folder)
        return _trained(trl.SFTTrainer, task, model, args, chats, processing_class=task.tokenizer)

    sides: dict[str, Side] = {
        PACKED: partial(ours, {'batch_size': budget, 'packed': True}),
        'bucketdata, padded': partial(ours, _best_padded(data, budget, n_steps)),
        'Trainer': partial(stock, 'random'),
        'Trainer, group_by_length': partial(stock, 'group_by_length'),
    }
    if task.chats:
        sides['SFTTrainer'] = partial(sft, {'per_device_train_batch_size': batch_size})
        sides['SFTTrainer, packing'] = partial(
            sft, {'per_device_train_batch_size': 1, 'packing': True, 'max_length': budget}
        )
    ready = _without_padding(batches, device)

    def floor(model: Any, folder: str) -> Any:
        args = transformers.TrainingArguments(
            folder, 1, dataloader_pin_memory=False, remove_unused_columns=False, **common
        )
        return _trained(transformers.Trainer, task, model, args, ready, data_collator=itemgetter(0))

    return sides | {FLOOR: floor, f'{FLOOR}, in a bare loop': partial(_bare_loop, ready)}


def _best_padded(data: Any, budget: int, n_steps: int) -> dict[str, int]:
    """The buckets and the budget with the least padding, among those that need no more steps."""
    found = []
    for n_buckets in (1, 2, 4, 8, 16, 32):
        for size in range(budget, 3 * budget, budget // 32):
            if len(data.build(size, n_buckets, True, device='cpu').loader) <= n_steps:
                cells = sum(batch[0]['input_ids'].numel() for batch in data.loader)
                found.append((cells, size, n_buckets))
                break
    _, size, n_buckets = min(found)
    return {'batch_size': size, 'n_buckets': n_buckets}


def _trained(kind: Any, task: Task, model: Any, args: Any, data: Any, **others: Any) -> tuple[int, float, Any]:
    given = []

    class Counting(kind):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            ids, labels = inputs['input_ids'], inputs['labels']
            sums = ids.where(ids != task.tokenizer.pad_token_id, 0).sum(), labels.clamp(min=0).sum()
            given.append(torch.stack([*sums, (labels >= 0).sum()]))
            return super().training_step(model, inputs, *rest)

    output = Counting(model, args=args, train_dataset=data, **others).train()
    return output.global_step, output.training_loss, sum(given).tolist()


def _without_padding(batches: list[Any], device: str) -> list[dict[str, torch.Tensor]]:
    """The epoch's pieces, cut into rows of the mean length, and dealt to as many steps."""
    ids = torch.cat([batch[0]['input_ids'][0] for batch in batches])
    n_rows = sum(map(len, batches))
    length = round(len(ids) / n_rows)
    n_rows = len(ids) // length
    if len(batches[0].fields) == 1:
        labels = torch.cat([batch[0]['labels'][0] for batch in batches])[: n_rows * length].view(n_rows, length)
    elif len(batches[0][1]) == len(batches[0]):
        labels = torch.cat([batch[1] for batch in batches] * 2)[:n_rows]
    else:
        labels = torch.cat([pieces.to_pieces(tags)[0] for pieces, tags in batches])
        labels = labels[: n_rows * length].view(n_rows, length)
    parts = (each.to(device).tensor_split(len(batches)) for each in (ids[: n_rows * length].view(n_rows, -1), labels))
    return [{'input_ids': own, 'labels': own_labels} for own, own_labels in zip(*parts, strict=True)]


def _bare_loop(batches: list[dict[str, torch.Tensor]], model: Any, folder: str) -> tuple[int, float, None]:
    """With the Trainer's optimizer, and nothing else of it."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)
    model.train()
    model.config.use_cache = False
    losses = []
    for batch in batches:
        with torch.autocast('cuda', torch.bfloat16) if model.device.type == 'cuda' else contextlib.nullcontext():
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        losses.append(loss.detach())
    return len(batches), torch.stack(losses).mean().item(), None

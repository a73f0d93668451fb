"""Runs on two CPU ranks under torchrun. Each recipe leaves what this rank saw in a JSON file."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from bucketdata import Batch, StateError, collate_fn
from tests.helpers import SAMPLE, reference

FOLDER, RANK = Path(sys.argv[1]), int(os.environ['RANK'])


def tagger(dataset):
    torch.manual_seed(0)
    return torch.nn.Embedding(len(dataset.transform.FORM[0].vocab), len(dataset.transform.CPOS.vocab))


def summed_loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0])[batch.mask], batch[2][batch.mask], reduction='sum')


def gathered(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def plain_ddp():
    dataset = reference(SAMPLE, cache=True, bin=FOLDER / 'bin').build(300, 4, shuffle=True, distributed=True)
    model, alone = torch.nn.parallel.DistributedDataParallel(tagger(dataset)), tagger(dataset)
    epochs, gaps = [[], []], []
    for seen in epochs:
        for batch in dataset.loader:
            seen.append(batch.indices.tolist())
            model.zero_grad(), alone.zero_grad()
            (summed_loss(model, batch) * 2 / batch.step_tokens).backward()
            union = Batch([dataset[i] for part in gathered(seen[-1]) for i in part]).compose(dataset.transform)
            (summed_loss(alone, union) / union.lens.sum()).backward()
            gaps.append((model.module.weight.grad - alone.weight.grad).abs().max().item())
    with dataset.build(300, 4, distributed=True, even=False).writer(FOLDER / 'out.conllu') as writer:
        for batch in dataset.loader:
            batch.tags = [[tag.lower() for tag in sentence.tags] for sentence in batch.sentences]
            writer.write(batch)
    return {'epochs': epochs, 'gap': max(gaps), 'written': (FOLDER / 'out.conllu').exists()}


def accumulation():
    gaps = []
    for options in ({'packed': True}, {'n_buckets': 4}):
        dataset = reference().build(150, shuffle=True, distributed=True, accumulate=3, **options)
        model, alone, seen = torch.nn.parallel.DistributedDataParallel(tagger(dataset)), tagger(dataset), []
        for batch in dataset.loader:
            seen += batch.indices.tolist()
            with nullcontext() if batch.ends_step else model.no_sync():
                (summed_loss(model, batch) * 2 / batch.step_tokens).backward()
            if batch.ends_step:
                union = Batch([dataset[i] for part in gathered(seen) for i in part]).compose(dataset.transform)
                (summed_loss(alone, union) / union.lens.sum()).backward()
                gaps.append((model.module.weight.grad - alone.weight.grad).abs().max().item())
                model.zero_grad(), alone.zero_grad(), seen.clear()
        assert not seen
    return gaps


def disagreements():
    def error_of(dataset, **options):
        try:
            dataset.build(**{'batch_size': 300, 'distributed': True, **options})
        except StateError as error:
            return str(error)

    return {
        'settings': error_of(reference(), batch_size=300 + RANK),
        'data': error_of(reference(max_len=20 + RANK)),
        'none': error_of(reference()),
    }


def absence():
    os.environ['BUCKETDATA_RANK_TIMEOUT'] = '0.5'
    try:
        return RANK == 0 and reference().build(300, distributed=True)
    except StateError as error:
        return str(error)
    finally:
        dist.barrier()


def lightning():
    import lightning as L

    dataset = reference()

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.epochs = tagger(dataset), [[], []]

        def train_dataloader(self):
            return dataset.build(300, 4, shuffle=True, distributed=True).loader

        def predict_dataloader(self):
            return dataset.build(300, 4, distributed=True, even=False).loader

        def training_step(self, batch):
            self.epochs[self.current_epoch].append(batch.indices.tolist())
            loss = summed_loss(self.model, batch) * self.trainer.world_size / batch.step_tokens
            self.log('loss', loss, batch_size=len(batch))
            return loss

        def predict_step(self, batch):
            return batch.indices.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def trainer(**options):
        quiet = {'logger': False, 'enable_progress_bar': False, 'enable_model_summary': False}
        return L.Trainer(
            accelerator='cpu',
            devices=2,
            strategy='ddp',
            max_epochs=2,
            use_distributed_sampler=False,
            **quiet,
            **options,
        )

    saver = L.pytorch.callbacks.ModelCheckpoint(FOLDER, '{step}', every_n_train_steps=1, save_top_k=-1)
    trainer(callbacks=[saver]).fit(module := Module())
    steps, resumed = len(module.epochs[0]), {}
    for step in (3, steps, steps + 2):
        trainer(enable_checkpointing=False).fit(again := Module(), ckpt_path=FOLDER / f'step={step}.ckpt')
        resumed[step] = again.epochs[0] + again.epochs[1]
    return {
        'epochs': module.epochs,
        'resumed': resumed,
        'predicted': trainer(enable_checkpointing=False).predict(module),
    }


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    dataset = reference().build(300, 4, shuffle=True, distributed=True, device=accelerator.device)
    model = tagger(dataset)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    stock = torch.utils.data.DataLoader(
        dataset, batch_sampler=dataset.loader.batch_sampler.all_ranks(), collate_fn=collate_fn
    )
    results = {}
    for name, loader in {'epochs': dataset.loader, 'prepared': accelerator.prepare(stock)}.items():
        results[name] = [[], []]
        for seen in results[name]:
            for batch in loader:
                seen.append(batch.indices.tolist())
                accelerator.backward(summed_loss(model, batch) * accelerator.num_processes / batch.step_tokens)
                optimizer.step(), optimizer.zero_grad()
    return results


if __name__ == '__main__':
    dist.init_process_group('gloo')
    for recipe in (plain_ddp, accumulation, disagreements, lightning, accelerate, absence):
        (FOLDER / f'{recipe.__name__}-{RANK}.json').write_text(json.dumps(recipe()))
    dist.destroy_process_group()

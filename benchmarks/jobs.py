"""Whole jobs with default settings, from the data set to the last checkpoint. Below 1, fulmen is faster.

Every contender shuffles, trains with AdamW, a cosine schedule and clipping, and validates and saves after each epoch.
"""

import functools
import gc
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import datasets
import hugging_face
import lightning
import loops
import numpy as np
import torch
import transformers
from paired import arguments, hardware, in_turns, ratio, silence
from tabulate import tabulate
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate
from workloads import WORKLOADS, convolutional, mlp, transformer

import fulmen


@dataclass(frozen=True)
class Job:
    title: str
    network: Callable
    data: Callable  # From a number of samples. It has a validation set of an eighth.
    samples: int
    epochs: int
    batch_size: int = 128
    workers: int = 0
    collate: Callable | None = None
    is_plain: bool = False  # fulmen gets Lightning's module and loaders, as they are.


class Rows(Dataset):
    def __init__(self, count, shape=(784,)):
        self.inputs, self.labels = torch.randn(count, *shape), torch.randint(10, (count,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"inputs": self.inputs[index], "labels": self.labels[index]}


def convert(row):
    return row.float()


class Converted(Rows):
    def __getitem__(self, index):
        return {"inputs": convert(self.inputs[index]), "labels": self.labels[index]}


class Augmented(Rows):
    def __getitem__(self, index):
        top, left = np.random.randint(5, size=2)
        image = self.inputs[index, :, top : top + 28, left : left + 28] * (0.8 + 0.4 * torch.rand(()))
        return {"inputs": image.flip(2) if torch.rand(()) < 0.5 else image, "labels": self.labels[index]}


def arrow_rows(count):
    rows = Rows(count)
    return datasets.Dataset.from_dict({"inputs": rows.inputs.numpy(), "labels": rows.labels.numpy()}).with_format(
        "torch"
    )


def token_lists(count):
    lists = [torch.randint(1000, (length,)).tolist() for length in torch.randint(8, 34, (count,))]
    return datasets.Dataset.from_dict({"inputs": lists})


def pad(samples):
    rows = [torch.tensor(sample["inputs"]) for sample in samples]
    labels = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=-100)
    return {"inputs": pad_sequence([row[:-1] for row in rows], batch_first=True), "labels": labels.flatten()}


MLP = WORKLOADS["mlp"].network
JOBS = {
    "class": Job("MLP, a Dataset class", MLP, Converted, 16_384, epochs=3),
    "plain": Job("the same, as a LightningModule with its loaders", MLP, Converted, 16_384, epochs=3, is_plain=True),
    "arrow": Job("MLP, a Hugging Face data set in torch format", MLP, arrow_rows, 4096, epochs=5),
    "images": Job(
        "3 convolutions, augmented images, 1 worker",
        convolutional,
        functools.partial(Augmented, shape=(1, 32, 32)),
        4096,
        epochs=2,
        workers=1,
    ),
    "text": Job("transformer, tokenized text", transformer, token_lists, 256, epochs=2, batch_size=8, collate=pad),
    "full": Job("small MLP, one batch an epoch", lambda: mlp(784, 32, 10), Rows, 256, epochs=200, batch_size=256),
}


def loss_of(net, batch):
    return loops.loss_of(net, (batch["inputs"], batch["labels"]))


def loaders(job, train, val):
    options = {"batch_size": job.batch_size, "num_workers": job.workers, "collate_fn": job.collate}
    return DataLoader(train, shuffle=True, **options), DataLoader(val, **options)


def optimizer_for(job, net):
    optimizer, steps = torch.optim.AdamW(net.parameters(), loops.RATE), math.ceil(job.samples / job.batch_size)
    return list(net.parameters()), optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.epochs * steps)


def plain_loop(job, net, train, val, folder, device):
    (train, val), parts, history = loaders(job, train, val), optimizer_for(job, net.to(device)), []
    for _ in range(job.epochs):
        net.train()
        for batch in train:
            (loss := loss_of(net, {key: value.to(device) for key, value in batch.items()})).backward()
            history.append(loss.item())
            loops.step_all([parts])
        net.eval()
        with torch.no_grad():
            history += [loss_of(net, {key: value.to(device) for key, value in batch.items()}).item() for batch in val]
        torch.save([part.state_dict() for part in (net, *parts[1:])], Path(folder, "last.pt"))


class InLightning(loops.InLightning):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch["inputs"], batch["labels"]), batch_idx)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net, batch))


def flags(job, device):
    """Progress bars are off for all, as in a job that writes to a file."""
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return {"accelerator": device, "devices": 1, "max_epochs": job.epochs, "gradient_clip_val": loops.CLIP, **quiet}


def with_lightning(job, net, train, val, folder, device):
    trainer = lightning.Trainer(default_root_dir=folder, **flags(job, device))
    trainer.fit(InLightning(net, [optimizer_for(job, net)]), *loaders(job, train, val))


def forward(self, batch, stage):
    return {"loss": loss_of(self.net, batch)}


def with_fulmen(job, net, train, val, folder, device):
    if job.is_plain:
        module = InLightning(net, [optimizer_for(job, net)])
        fulmen.fit(module, *loaders(job, train, val), run_dir=folder, **flags(job, device))
        return
    module = fulmen.Module(forward=forward, net=net, optim={"type": "AdamW", "lr": loops.RATE})
    data = fulmen.DataModule(train, val, batch_size=job.batch_size, num_workers=job.workers, collate_fn=job.collate)
    fulmen.fit(module, data, run_dir=folder, **flags(job, device))


def with_trainer(job, net, train, val, folder, device):
    settings = transformers.TrainingArguments(
        folder,
        num_train_epochs=job.epochs,
        per_device_train_batch_size=job.batch_size,
        per_device_eval_batch_size=job.batch_size,
        dataloader_num_workers=job.workers,
        learning_rate=loops.RATE,
        lr_scheduler_type="cosine",
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        use_cpu=device == "cpu",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(hugging_face.Model(net), settings, job.collate or default_collate, train, val)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


LOOPS = {"fulmen": with_fulmen, "Lightning": with_lightning, "HF Trainer": with_trainer, "plain loop": plain_loop}


def seconds(loop, job, data, device):
    torch.manual_seed(0)
    net = job.network()
    gc.collect()  # Nobody pays for the garbage of the contender before.
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        loop(job, net, *data, folder, device)
        return time.perf_counter() - started


def main():
    parser = arguments(__doc__, rounds=7)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    silence()
    torch.set_num_threads(1)
    table, peers = [], list(LOOPS)[1:]
    for job in map(JOBS.get, args.jobs):
        data = job.data(job.samples), job.data(job.samples // 8)
        contenders = {name: functools.partial(seconds, loop, job, data, args.device) for name, loop in LOOPS.items()}
        if not table:  # The device's start-up and late imports are no part of a job.
            in_turns(contenders, 1)
        times = in_turns(contenders, args.rounds)
        sizes = f"{job.samples:,} x {job.epochs}"
        table.append(
            [job.title, sizes, statistics.median(times["fulmen"]), *(ratio(times, "fulmen", p) for p in peers)]
        )
        print(tabulate(table[-1:], tablefmt="plain", floatfmt=".2f"), file=sys.stderr)  # In case it is cut short.
    print(tabulate(table, ["job", "samples x epochs", "fulmen, s", *peers], tablefmt="github", floatfmt=".2f"))
    print(f"\n{hardware(args.device)}; median of {args.rounds} paired rounds")


if __name__ == "__main__":
    main()

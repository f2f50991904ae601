"""Whole configurations drawn from a seed. Each is stopped one to three times, and must end as its unbroken run.

python -m tests.configurations FIRST_SEED COUNT
"""

import contextlib
import logging
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loguru import logger
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

import fulmen
from fulmen import callbacks as cb
from tests.algorithms.recipes import SAM
from tests.helpers import fp16, mlp
from tests.processes import flags_for, on_ranks
from tests.run.stops import FLAGS, Augmented, AugmentedStream, SeekingStream

OPTIMS = {
    "default": "AdamW",
    "warmup": {
        "optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9},
        "scheduler": {"type": "OneCycleLR", "warmup": 2},
    },
    "plateau": {
        "optimizer": {"type": "Adam", "lr": 0.02},
        "scheduler": {"type": "ReduceLROnPlateau", "patience": 0, "monitor": "train_loss"},
    },
    "two": {"head": {"modules": "head", "optimizer": "RMSprop"}, "rest": {"frequency": 2, "interval": "epoch"}},
    "slow": {"head": {"modules": "head", "frequency": 3}, "rest": {"frequency": 2, "gradient_clip_val": 0.1}},
}
CALLBACKS = {
    "ema": lambda: cb.EMA("body", decay=(0.5, 0.9)),
    "probe": lambda: cb.OnlineProbe(
        "probe", "features", "target", nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)), optim={"frequency": 2}
    ),
    "knn": lambda: cb.OnlineKNN("knn", "features", "target", 12, 3),
    "spikes": lambda: cb.SkipSpikes(4, sigma=0.5),
    "unfreeze": lambda: cb.Unfreeze("body", step=2),
    "norms": cb.GradientNorm,
    "best": cb.RestoreBest,
    "drawing": lambda: Drawing(),
}
DATA = ["module", "steps per epoch", "stream", "seeking stream", "loader", "sampler", "two loaders", "iterable loader"]
UNSIZED = ("stream", "seeking stream", "iterable loader", "shards")


def read_pairs(size):
    """Every lane has an even number of samples, since BatchNorm refuses a batch of one."""
    return (Augmented(size, size)[index] for index in range(size))


def mixed(size, other):
    return fulmen.Mixture({"rows": Augmented(size - 8), "other": other}, weights={"rows": 2, "other": 1})


def shards(size):
    return fulmen.Shards([size // 4 * 2, 6, 0, 4], read_pairs, shuffle_buffer=5)


SOURCES = {
    "weighted": lambda n: {"train": Augmented(n), "sampler": WeightedRandomSampler(range(1, n + 1), n)},
    "tokens": lambda n: {"train": Augmented(n), "batch_sampler": fulmen.TokenBatches([2] * 8 + [4] * (n - 8), 16)},
    "shards": lambda n: {"train": shards(n)},
    "endless shards": lambda n: {"train": shards(n), "steps_per_epoch": 4},
    "mixture": lambda n: {"train": mixed(n, Augmented(8, 2))},
    "mixture with a stream": lambda n: {"train": mixed(n, AugmentedStream(6)), "steps_per_epoch": 5},
    "mixture with shards": lambda n: {"train": mixed(n, shards(n)), "steps_per_epoch": 5},
}


class Drawing(lightning.Callback):
    def on_train_epoch_end(self, *_):
        torch.rand(3)

    on_train_batch_end = on_validation_end = on_train_epoch_end


def draw(seed):
    choose = random.Random(seed)
    strategy = choose.choices([None, "ddp", "fsdp"], [8, 1.5, 0.5])[0]
    return {
        "strategy": strategy,
        "data": choose.choice(DATA),
        "size": choose.choice([16, 20, 28]) * (2 if strategy else 1),
        "drop_last": choose.random() < 0.3,
        "optim": choose.choice(list(OPTIMS)),
        "accumulation": choose.choice([1, 1, 2, 3]),
        "micro_batch_size": choose.choice([None, None, 2, None if strategy == "fsdp" else "auto"]),
        "validation": choose.choice(
            [None, {}, {}, {"val_check_interval": 2}, {"val_check_interval": 3}, {"check_val_every_n_epoch": 2}]
        ),
        "monitors": choose.random() < 0.5,
        "callbacks": [name for name in CALLBACKS if choose.random() < 0.25],
        "precision": choose.choice(["32-true", "32-true", "bf16-mixed", "32-true" if strategy == "fsdp" else "fp16"]),
        "limit": choose.choice([{"max_epochs": 3}, {"max_steps": choose.randint(4, 9)}]),
        "nan_at": choose.choice([None, None, None, 2]),
        "save_every": choose.choice([None, 1, 2]),
        "stops": [
            (choose.choice(["signal", "crash"]), choose.choice(["train", "train", "validation"]), choose.randint(1, 6))
            for _ in range(choose.randint(1, 3))
        ],
        "algorithm": choose.choice([None] * 4 + list(ALGORITHMS)[: 2 if strategy == "fsdp" else None]),
        "source": choose.choice([None] * 7 + list(SOURCES)),  # In place of "data".
        "data_options": {},
        "flags": {},
    }


def forward(self, batch, stage):
    x, y = (torch.cat(pair) for pair in zip(*batch.values(), strict=True)) if isinstance(batch, dict) else batch
    features = (self.body(x) - self.centre) * self.spread
    if stage == "fit":
        self.centre = 0.9 * self.centre + 0.1 * x[:, :3].mean(0)
        self.spread = 0.9 * self.spread + 0.1 * x.abs().mean()
    logits = self.head(features)
    loss = F.cross_entropy(logits, y) * (torch.nan if stage == "fit" and self.global_step == self.nan_at else 1)
    items = len(y) + 0.1 * int(y.sum()) * self.has_fractions
    state = {"preds": logits, "target": y, "features": features.float(), "log": {"size": logits.norm()}}
    return {"loss": loss, "num_items": items, **state}


def global_forward(self, batch, stage):
    def loss(logits, y):
        is_spoiled = stage == "fit" and self.global_step == self.nan_at
        return F.cross_entropy(logits - logits.mean(0), y) * (torch.nan if is_spoiled else 1)

    state = forward(self, batch, stage)
    return state | {"loss": fulmen.GlobalLoss(loss, state["preds"].float(), state["target"])}


ALGORITHMS = {
    "global loss": {"forward": global_forward},
    "phases": {
        "forward": {"head": forward, "rest": global_forward},
        "optim": {"head": {"modules": "head", "optimizer": "RMSprop"}, "rest": {"frequency": 2}},
    },
    "closure": {"optim": {"type": SAM, "lr": 0.1, "momentum": 0.9}},
    "schedule-free": {"optim": {"type": "schedulefree.AdamWScheduleFree", "lr": 0.02}},
}


def data_of(config):
    size, kind, val = (
        config["size"],
        config["data"],
        None if config["validation"] is None else Augmented(config.get("val_size", 6), 1),
    )
    if config["source"]:
        options = {"batch_size": 4, "drop_last": config["drop_last"], **SOURCES[config["source"]](size)}
        return (fulmen.DataModule(val=val, **options | config["data_options"]),)
    loaders = {
        "loader": lambda: DataLoader(Augmented(size), 4, shuffle=True),
        "sampler": lambda: DataLoader(Augmented(size), 4, sampler=SubsetRandomSampler(range(size))),
        "two loaders": lambda: {
            name: DataLoader(Augmented(count), 4, shuffle=True) for name, count in (("a", 8), ("b", size))
        },
        "iterable loader": lambda: DataLoader(AugmentedStream(size), 4),
    }
    if kind in loaders:
        return loaders[kind](), val and DataLoader(val, 4)
    size += 2 * config["drop_last"]
    train = {
        "stream": AugmentedStream,
        "seeking stream": lambda n: SeekingStream(list(zip(Augmented(n).x, Augmented(n).y, strict=True))),
    }.get(kind, Augmented)(size)
    options = {
        "batch_size": 4,
        "drop_last": config["drop_last"],
        "steps_per_epoch": 3 if kind == "steps per epoch" else None,
    }
    return (fulmen.DataModule(train, val, **options | config["data_options"]),)


class Stop(lightning.Callback):
    def __init__(self, how, where, count):
        self.how, self.left = how, count
        setattr(self, f"on_{where}_batch_start", self.count_down)

    def count_down(self, trainer, *_):
        self.left -= not trainer.sanity_checking
        if self.left == 0 and self.how == "crash":
            raise InterruptedError
        if self.left == 0 and trainer.is_global_zero:
            os.kill(os.getpid(), signal.SIGTERM)


def run(config, run_dir, stop=None):
    torch.manual_seed(0)
    body, metrics = (
        nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), mlp()),
        {
            "fit": {"acc": MulticlassAccuracy(3)},
            "validate": {"auc": MulticlassAUROC(3), "mean": (MeanMetric(), "features")},
        },
    )
    settings = {name: config[name] for name in ("micro_batch_size", "nan_at")}
    settings |= {"forward": forward, "optim": OPTIMS[config["optim"]], **ALGORITHMS.get(config["algorithm"], {})}
    module = fulmen.Module(
        body=body, head=nn.Linear(3, 3), metrics=metrics, has_fractions=config.get("has_fractions", False), **settings
    )
    module.register_buffer("centre", torch.zeros(3), persistent=False)
    module.register_buffer("spread", torch.ones(()))
    names = config["callbacks"]
    suffix = "_head" * (config["algorithm"] == "phases")
    callbacks = [cb.RestoreBest(f"train_loss{suffix}") if name == "best" else CALLBACKS[name]() for name in names]
    callbacks += [Stop(*stop)] if stop else []
    flags = {
        **FLAGS,
        **config["limit"],
        **(config["validation"] or {}),
        "log_every_n_steps": 2,
        "num_sanity_val_steps": 1,
    }
    if "max_epochs" in flags and (config["source"] or config["data"]) in UNSIZED:
        flags["max_steps"] = 30  # Schedules and ramps need a length.
    flags |= (
        {"plugins": fp16(init_scale=2.0**17, growth_interval=2)}
        if config["precision"] == "fp16"
        else {"precision": config["precision"]}
    )
    flags |= flags_for(config["strategy"]) | {"use_distributed_sampler": True} if config["strategy"] else {}
    monitor = ("train_loss" if config["validation"] is None else "val_loss") if config["monitors"] else None
    options = {
        "seed": 1,
        "monitor": monitor and monitor + suffix,
        "save_every": config["save_every"],
        "accumulate_grad_batches": config["accumulation"],
    }
    result = fulmen.fit(
        module, *data_of(config), run_dir=run_dir, callbacks=callbacks, **options, **flags | config["flags"]
    )
    last = torch.load(result.last_path)
    return {
        "export": load_file(Path(run_dir, "model.safetensors")),
        "last": dict(last["state_dict"]),
        "optimizers": [state["state"] for state in last["optimizer_states"]],
        "metrics": result.metrics,
    }, (result.stop_reason, result.best_path and result.best_path.name, Path(run_dir, "metrics.csv").read_text())


def compare(seed):
    config = draw(seed)
    for stop in config["stops"]:
        with contextlib.suppress(InterruptedError, SystemExit):
            run(config, f"{seed}/stopped", stop)
        if config["strategy"]:
            dist.barrier()
    (found, found_texts), (expected, texts) = run(config, f"{seed}/stopped"), run(config, f"{seed}/whole")
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert found_texts == texts


def compare_all(seeds):
    logger.disable("fulmen")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for seed in seeds:
        compare(seed)


def main(first, count):
    torch.set_num_threads(1)
    failed = []
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                on_ranks(compare_all, [seed]) if draw(seed)["strategy"] else compare_all([seed])
            except Exception:  # noqa: BLE001
                failed.append(seed)
                print(seed, draw(seed), traceback.format_exc(limit=-2), flush=True)
    print(f"{count - len(failed)} passed, {len(failed)} failed")
    return failed


if __name__ == "__main__":
    from tests.configurations import main as importable  # Other processes must find its functions by name.

    sys.exit(bool(importable(*map(int, sys.argv[1:]))))

"""Whole configurations drawn from a seed. Each is stopped one to three times, and must end as its unbroken run.

    python -m tests.configurations FIRST_SEED COUNT
    python -m tests.configurations FIRST_SEED COUNT --any-ranks

With --any-ranks each has a `global_batch_size`, goes on with another number of ranks after each stop, and must end as
the unbroken run on one rank. To cover a new feature, give it a row in `FEATURES` and read that in `run`.
"""

import argparse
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
import torch.nn.functional as F
from loguru import logger
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler, default_collate
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

import fulmen
from fulmen import callbacks as cb
from tests import start_up
from tests.algorithms.recipes import SAM
from tests.helpers import fp16, mlp
from tests.processes import flags_for, on_kept_ranks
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


def forward(self, batch, stage):
    x, y = (torch.cat(pair) for pair in zip(*batch.values(), strict=True)) if isinstance(batch, dict) else batch
    features = (self.body(x) - self.centre) * self.spread
    if stage == "fit":
        seen = torch.ones_like(x[:1]) if self.has_passes else x  # Passes may gather nothing from their samples.
        self.centre = 0.9 * self.centre + 0.1 * seen[:, :3].mean(0)
        self.spread = 0.9 * self.spread + 0.05 * seen.abs().mean()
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


def mixup(samples):
    x, y = default_collate(samples)
    return torch.lerp(x, x.flip(0), random.random() / 4), y


def one_of(*values):
    return lambda choose, config: choose.choice(values)


def always(value):
    return lambda choose, config: value


def unless_sharded(*values, sharded):
    return lambda choose, config: choose.choice(sharded if config["strategy"] == "fsdp" else values)


def draw_stops(choose, config):
    """Each says how the run is stopped, in which stage, and at which batch since its start."""
    return [
        (choose.choice(["signal", "crash"]), choose.choice(["train", "train", "validation"]), choose.randint(1, 6))
        for _ in range(choose.randint(1, 3))
    ]


# A row draws its value from a generator and the rows above it. Add rows at the end, so that seeds keep their meaning.
FEATURES = {
    "strategy": lambda choose, config: choose.choices([None, "ddp", "fsdp"], [8, 1.5, 0.5])[0],
    "data": one_of(*DATA),
    "size": lambda choose, config: choose.choice([16, 20, 28]) * (2 if config["strategy"] else 1),
    "drop_last": lambda choose, config: choose.random() < 0.3,
    "optim": one_of(*OPTIMS),
    "accumulation": one_of(1, 1, 2, 3),
    "micro_batch_size": unless_sharded(None, None, 2, "auto", sharded=[None, None, 2, None]),
    "validation": one_of(
        None, {}, {}, {"val_check_interval": 2}, {"val_check_interval": 3}, {"check_val_every_n_epoch": 2}
    ),
    "monitors": lambda choose, config: choose.random() < 0.5,
    "callbacks": lambda choose, config: [name for name in CALLBACKS if choose.random() < 0.25],
    "precision": unless_sharded(
        "32-true", "32-true", "bf16-mixed", "fp16", sharded=["32-true", "32-true", "bf16-mixed", "32-true"]
    ),
    "limit": lambda choose, config: choose.choice([{"max_epochs": 3}, {"max_steps": choose.randint(4, 9)}]),
    "nan_at": one_of(None, None, None, 2),
    "save_every": one_of(None, 1, 2),
    "stops": draw_stops,
    "algorithm": unless_sharded(*[None] * 4, *ALGORITHMS, sharded=[*[None] * 4, "global loss", "phases"]),
    "source": one_of(*[None] * 7, *SOURCES),  # In place of "data".
    "global_batch_size": always(None),
    "collate_fn": always(None),
    "val_size": always(6),
    "has_fractions": always(False),
}
# These rows are drawn again for a run on any ranks.
ON_ANY_RANKS = {
    "strategy": always("ddp"),
    "accumulation": always(1),
    "global_batch_size": one_of(4, 8, 12, 16, 20, 28),
    "collate_fn": one_of(None, mixup),
    "data": one_of(*DATA[:4]),
    "source": one_of(*[None] * 4, *(name for name in SOURCES if name != "tokens")),
    "size": one_of(44, 62, 70),
    "val_size": always(23),
    "has_fractions": lambda choose, config: choose.random() < 0.5,
    # Lanes that share a shard might end with one sample, which BatchNorm refuses.
    "drop_last": lambda choose, config: config["drop_last"] or "shards" in str(config["source"]),
    # An epoch may have only one batch.
    "validation": lambda choose, config: config["validation"] and {"check_val_every_n_epoch": 2},
}


def draw(seed, *, any_ranks=False):
    config, tables = {"seed": seed}, [(FEATURES, random.Random(seed))]
    if any_ranks:
        tables.append((ON_ANY_RANKS, random.Random(f"passes {seed}")))
    for table, choose in tables:
        for name, feature in table.items():
            config[name] = feature(choose, config)
    return config


def data_of(config):
    size, kind = config["size"], config["data"]
    val = None if config["validation"] is None else Augmented(config["val_size"], 1)
    options = {"batch_size": 4, **{name: config[name] for name in ("drop_last", "global_batch_size", "collate_fn")}}
    if config["source"]:
        return (fulmen.DataModule(val=val, **options | SOURCES[config["source"]](size)),)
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
    return (fulmen.DataModule(train, val, steps_per_epoch=3 if kind == "steps per epoch" else None, **options),)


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


def run(config, run_dir, ranks, stop=None):
    """Trains or resumes in this folder, and returns how the run ended: its numbers, and its texts."""
    torch.manual_seed(0)
    body, metrics = (
        nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), mlp()),
        {
            "fit": {"acc": MulticlassAccuracy(3)},
            "validate": {"auc": MulticlassAUROC(3), "mean": (MeanMetric(), "features")},
        },
    )
    settings = {name: config[name] for name in ("micro_batch_size", "nan_at", "has_fractions")}
    settings |= {"forward": forward, "optim": OPTIMS[config["optim"]], **ALGORITHMS.get(config["algorithm"], {})}
    module = fulmen.Module(body=body, head=nn.Linear(3, 3), metrics=metrics, **settings)
    module.has_passes = bool(config["global_batch_size"])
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
    if ranks > 1:
        flags |= {"strategy": flags_for(config["strategy"])["strategy"], "devices": ranks}
        if config["strategy"] == "ddp":
            flags["strategy"]._ddp_kwargs["broadcast_buffers"] = True  # Rank 0's buffers are meant.
    if config["global_batch_size"]:
        flags["deterministic"] = True
    monitor = ("train_loss" if config["validation"] is None else "val_loss") if config["monitors"] else None
    options = {
        "seed": 1,
        "monitor": monitor and monitor + suffix,
        "save_every": config["save_every"],
        "accumulate_grad_batches": config["accumulation"],
    }
    result = fulmen.fit(module, *data_of(config), run_dir=run_dir, callbacks=callbacks, **options, **flags)
    last = torch.load(result.last_path)
    return {
        "export": load_file(Path(run_dir, "model.safetensors")),
        "last": dict(last["state_dict"]),
        "optimizers": [state["state"] for state in last["optimizer_states"]],
        "metrics": result.metrics,
    }, (result.stop_reason, result.best_path and result.best_path.name, Path(run_dir, "metrics.csv").read_text())


@contextlib.contextmanager
def quiet():
    logger.disable("fulmen")
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.enable("fulmen")
        logging.disable(logging.NOTSET)


def run_until(config, run_dir, ranks, stop):
    """One start of the job, on one of its ranks. It returns None if it was stopped."""
    with quiet(), contextlib.suppress(InterruptedError, SystemExit):
        return run(config, run_dir, ranks, stop)
    return None


def launch(config, folder, ranks, stop=None):
    """Each rank's ending."""
    arguments = config, f"{config['seed']}/{folder}", ranks, stop
    endings = on_kept_ranks(run_until, *arguments, ranks=ranks) if ranks > 1 else [run_until(*arguments)]
    assert stop or None not in endings, "the run stopped by itself"
    return endings


def assert_same_endings(found, expected, name):
    for (numbers, texts), (expected_numbers, expected_texts) in zip(found, expected, strict=False):
        torch.testing.assert_close(
            numbers, expected_numbers, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}"
        )
        assert texts == expected_texts, f"{name}: the stop reason, best checkpoint or metrics.csv differs"


def check(config, unbroken_on=None, stopped_on=None):
    """Asserts that the stopped run, and every further unbroken one, ends as the first unbroken run.

    Args:
        config: From `draw`.
        unbroken_on: The number of ranks of each unbroken run. Default: one run, on the ranks of the strategy.
        stopped_on: The number of ranks until each of three stops, and after them. Default: as the first unbroken run.
    """
    first, *others = unbroken_on or [2 if config["strategy"] else 1]
    *until_stops, last = stopped_on or [first] * 4
    try:
        expected = launch(config, "unbroken", first)
        for ranks in others:
            assert_same_endings(launch(config, f"on-{ranks}", ranks), expected, f"unbroken on {ranks} ranks")
        for stop, ranks in zip(config["stops"], until_stops, strict=False):
            launch(config, "stopped", ranks, stop)
        assert_same_endings(launch(config, "stopped", last), expected, f"stopped on {[*until_stops, last]} ranks")
    except Exception as error:
        error.add_note(str(config))
        raise


def check_on_drawn_ranks(seed):
    choose = random.Random(seed)
    check(draw(seed, any_ranks=True), [1, choose.randint(2, 4)], choose.sample([1, 2, 3, 4], 4))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, metavar="FIRST_SEED")
    parser.add_argument("count", type=int, metavar="COUNT")
    parser.add_argument("--any-ranks", action="store_true")
    given, failed = parser.parse_args(), 0
    torch.set_num_threads(1)
    start_up.remember_entry_points()
    for seed in range(given.first, given.first + given.count):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                check_on_drawn_ranks(seed) if given.any_ranks else check(draw(seed))
            except Exception:  # noqa: BLE001
                failed += 1
                print(f"seed {seed}:", traceback.format_exc(limit=-2), flush=True)
    print(f"{given.count - failed} passed, {failed} failed")
    return failed


if __name__ == "__main__":
    from tests.configurations import main as importable  # Other processes must find its functions by name.

    sys.exit(bool(importable()))

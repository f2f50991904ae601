"""A run with everything random in it, for tests that stop it and compare it with an unbroken one."""

import random
import shutil
from pathlib import Path

import lightning
import numpy as np
import torch
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import fulmen
from fulmen.checkpoint.names import oldest_first
from tests.helpers import QUIET, assert_same, batches, classifier, mlp
from tests.processes import whole_weights

FLAGS = {name: value for name, value in QUIET.items() if name != "logger"}


class Augmented(torch.utils.data.Dataset):
    def __init__(self, size, seed=0):
        ((self.x, self.y),) = batches([size], seed)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + torch.randn(4) / 9 + random.random() / 9 + np.random.rand() / 9, self.y[index]


class AugmentedStream(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.source = Augmented(size)

    def __iter__(self):
        order = torch.randperm(len(self.source)).tolist()
        return (self.source[index] for index in order)


class SeekingStream(torch.utils.data.IterableDataset):
    """Goes on from where its state says, and reads each pass in another order."""

    def __init__(self, items):
        self.items, self.state = items, {"pass": 0, "next": 0}

    def __iter__(self):
        order = random.Random(self.state["pass"]).sample(range(len(self.items)), len(self.items))
        while self.state["next"] < len(order):
            self.state["next"] += 1
            yield self.items[order[self.state["next"] - 1]]
        self.state = {"pass": self.state["pass"] + 1, "next": 0}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class SizedSeekingLoader(SeekingStream):
    def __len__(self):
        return len(self.items)


def noisy_module(**keywords):
    optim = {
        "slow": {"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}, "modules": r"net\.0", "frequency": 2},
        "epochs": {"modules": r"net\.2\.0", "interval": "epoch", "scheduler": "ExponentialLR"},
        "plateau": {
            "include": r"2\.2\.bias",
            "scheduler": {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.5},
        },
        "rest": {"optimizer": {"type": "AdamW", "lr": 0.01}, "scheduler": {"warmup": 2}},
    }
    torch.manual_seed(0)
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), mlp())
    metrics = {stage: {"acc": MulticlassAccuracy(3)} for stage in ("fit", "validate")}
    return classifier(**{"net": net, "optim": optim, "metrics": metrics, **keywords})


class SaveEverywhere(lightning.pytorch.callbacks.Checkpoint):
    """A checkpoint after every batch, validation and epoch."""

    def __init__(self):
        self.paths = []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.paths.append(f"stops/{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1], weights_only=False)

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def ending_of(module, trainer):
    return {
        "weights": whole_weights(module),
        "optimizers": [
            {
                key: {k: getattr(v, "to_local", lambda v=v: v)() for k, v in state.items()}
                for key, state in o.state_dict().get("state", {}).items()
            }
            for o in trainer.optimizers
        ],
        "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "metrics": dict(trainer.callback_metrics),
        "step": trainer.global_step,
    }


def fit_in(run_dir, data, module=None, **options):
    module = module or noisy_module()
    result = fulmen.fit(module, *data(), run_dir=run_dir, **{"seed": 1, **FLAGS, **options})
    return module, result


def check_every_checkpoint_of_fit(data, **options):
    """Resumes a copy of the finished run's folder from each checkpoint, as if it had been killed much later."""
    options = {"save_every": 1, "keep_last": None, "log_every_n_steps": 2, "accumulate_grad_batches": 2, **options}
    module, whole = fit_in("whole", data, **options)
    expected, paths = ending_of(module, whole.trainer), oldest_first(Path("whole/checkpoints"))
    assert len(paths) > 3
    for index, path in enumerate(paths[:-1]):
        copy = Path(shutil.copytree("whole", f"from_{path.name}"))
        for later in paths[index + 1 :]:
            (copy / "checkpoints" / later.name).unlink()
        module, result = fit_in(copy, data, **options)
        assert_same(ending_of(module, result.trainer), expected, exactly=True)
        assert (result.metrics, result.stop_reason) == (whole.metrics, whole.stop_reason)
        assert (copy / "metrics.csv").read_text() == Path("whole/metrics.csv").read_text(), path.name

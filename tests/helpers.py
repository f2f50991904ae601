"""Small models, data and Trainers that many tests share."""

import contextlib
import os
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning_utilities.core.inheritance import get_all_subclasses
from torch import nn

import fulmen
from fulmen.engine.engine import engine_of

ROOT = Path(__file__).parent.parent
PYTHONPATH = os.pathsep.join([str(Path(fulmen.__file__).parent.parent), str(ROOT)])
"""For the scripts that tests start, which must import the fulmen under test."""
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def slow(*values):
    """A case for make test-slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def trainer(**flags):
    callbacks = given if isinstance(given := flags.get("callbacks"), list) else [given]
    has_checkpoints = any(isinstance(callback, lightning.pytorch.callbacks.Checkpoint) for callback in callbacks)
    return lightning.Trainer(**{**QUIET, "enable_checkpointing": has_checkpoints, "num_sanity_val_steps": 0, **flags})


def mlp(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(dtype)


def batches(sizes, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(size, 4, generator=generator, dtype=dtype), torch.randint(3, (size,), generator=generator))
        for size in sizes
    ]


def is_a_trial(module):
    """Whether forward is only being tried, as for the test of a split."""
    with contextlib.suppress(RuntimeError, ValueError):  # It may have no Trainer, or Lightning's own.
        return module.trainer.training and engine_of(module).run.batch is None
    return False


def loader(items):
    """A plain list of batches would be taken for a list of loaders."""
    return torch.utils.data.DataLoader(items, batch_size=None, collate_fn=_unchanged)


def _unchanged(batch):
    return batch


@contextlib.contextmanager
def loader_classes_put_back():
    """Lightning patches these classes around a `*_dataloader` hook, and leaves them patched if the hook raises."""
    bases = (torch.utils.data.DataLoader, torch.utils.data.BatchSampler)
    before = {cls: dict(vars(cls)) for base in bases for cls in {base, *get_all_subclasses(base)}}
    yield
    for cls, attributes in before.items():
        for method in ("__init__", "__setattr__", "__delattr__"):
            for name in (method, f"__old{method}"):
                if name in attributes:
                    setattr(cls, name, attributes[name])
                elif name in vars(cls):
                    delattr(cls, name)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def classify(self, batch, stage):
    logits = self.net(batch[0])
    return {"loss": F.cross_entropy(logits, batch[1]), "preds": logits, "target": batch[1]}


def classifier(**keywords):
    return fulmen.Module(**{"forward": classify, "net": mlp(), **keywords})


class Plain(lightning.LightningModule):
    """What `classifier(optim=sgd())` is, under automatic optimization."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch):
        return classify(self, batch, "fit")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def sgd(lr=0.1, **entry):
    return {"optimizer": {"type": "SGD", "lr": lr}, "scheduler": None, **entry}


def train_by_hand(net, data, lr=0.1):
    """Plain SGD, one step per item of `data`. An item that is a list is joined into one large batch."""
    optimizer = torch.optim.SGD(net.parameters(), lr=lr)
    for item in data:
        x, y = map(torch.cat, zip(*item, strict=True)) if isinstance(item, list) else item
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net


def fp16(**scaler):
    """`precision="16-mixed"` would become bf16 on the CPU."""
    return [MixedPrecision("16-mixed", "cpu", scaler=torch.amp.GradScaler("cpu", **scaler))]


def assert_same(actual, expected, *, exactly=False, **tolerance):
    actual, expected = (item.state_dict() if isinstance(item, nn.Module) else item for item in (actual, expected))
    torch.testing.assert_close(actual, expected, **({"rtol": 0, "atol": 0} if exactly else tolerance))


class Rates(lightning.Callback):
    """The first group's rate at every step, per optimizer."""

    def on_train_start(self, trainer, module):
        self.seen = [[] for _ in trainer.optimizers]
        for optimizer, seen in zip(trainer.optimizers, self.seen, strict=True):
            optimizer.register_step_pre_hook(lambda o, *_, seen=seen: seen.append(o.param_groups[0]["lr"]))


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows, self.hyperparameters = [], {}

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params):
        self.hyperparameters.update(params)

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

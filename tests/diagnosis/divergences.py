"""Runs with a planted divergence, and healthy ones that look like it.

python -m tests.diagnosis.divergences
"""

import functools
import math
import tempfile

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from fulmen.callbacks import Rollback
from tests.run.stops import FLAGS

STEPS, START = 700, 230


@functools.cache
def digits():
    found = load_digits()
    return torch.tensor(found.data / 16).float(), torch.tensor(found.target)


def mlp(inputs=64, outputs=10, *middle):
    return nn.Sequential(
        nn.Linear(inputs, 48), *middle, nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, outputs)
    )


def classify(self, batch, stage):
    return {"loss": F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.1)}


def reconstruct(self, batch, stage):
    return {"loss": F.mse_loss(self.net(batch[0]), batch[0]) + 0.05}


OPTIMIZERS = {"SGD": {"type": "SGD", "lr": 0.05, "momentum": 0.9}, "Adam": {"type": "Adam", "lr": 3e-3}}


class Fault(lightning.Callback):
    """Harms training for some steps from `START` on."""

    def __init__(self, kind, start=START):
        self.kind, self.start = kind, start

    def on_train_batch_start(self, trainer, module, batch, index):
        since = trainer.global_step - self.start
        if self.kind == "bad data" and 0 <= since < 12:
            batch[0].mul_(3000)
        if self.kind == "NaN in a weight" and since == 0:
            next(module.parameters()).data.mul_(math.nan)
        if self.kind == "dead layer" and since == 0:
            module.net[0].bias.data.sub_(100)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        length = {"one large step": 1, "a stretch of large steps": 25, "for good": math.inf}.get(self.kind, 0)
        self.factor = 3000 if 0 <= trainer.global_step - self.start < length else 1
        self.before = [parameter.detach().clone() for parameter in module.net.parameters()]

    def on_train_batch_end(self, trainer, module, *_):
        if vars(self).pop("factor", 1) > 1:
            for parameter, before in zip(module.net.parameters(), self.before, strict=True):
                parameter.data.lerp_(before, -3000)


FAULTS = ["one large step", "a stretch of large steps", "bad data", "NaN in a weight", "dead layer"]
DIVERGING = [(task, name, fault) for task in ("classify", "reconstruct") for name in OPTIMIZERS for fault in FAULTS]


def fit(module, data, run_dir, callbacks, steps=STEPS, seed=0, **options):
    fulmen.fit(module, data, run_dir=run_dir, seed=seed, max_steps=steps, callbacks=callbacks, **FLAGS | options)
    return fulmen.Run(run_dir)


def final_loss(task, optimizer, callbacks, run_dir):
    """The loss on all samples after training, or infinity if the run has failed."""
    torch.manual_seed(0)
    forward = globals()[task]
    net = mlp(outputs=10 if forward is classify else 64)
    module = fulmen.Module(forward=forward, net=net, optim={"optimizer": OPTIMIZERS[optimizer]})
    try:
        fit(module, fulmen.DataModule(TensorDataset(*digits()), batch_size=32), run_dir, callbacks)
    except (FloatingPointError, RuntimeError):
        return math.inf
    return forward(module, digits(), "test")["loss"].item()


# Healthy runs


def sharp(self, batch, stage):
    return {"loss": F.cross_entropy(self.net(batch[0]), batch[1])}


def curriculum(self, batch, stage):
    """The samples get harder in two jumps."""
    noise = 0.6 * (self.global_step // 150)
    return sharp(self, (batch[0] + noise * torch.randn_like(batch[0]), batch[1]), stage)


def new_task(self, batch, stage):
    return sharp(self, (batch[0], (batch[1] + self.global_step // 200) % 10), stage)


def late_term(self, batch, stage):
    """A large term is switched on by a buffer."""
    self.beta.fill_(float(self.global_step > 200))
    logits = self.net(batch[0])
    return {"loss": F.cross_entropy(logits, batch[1]) + self.beta * logits.square().mean()}


def policy_gradient(self, batch, stage):
    policy = torch.distributions.Categorical(logits=self.net(batch[0]))
    reward = ((action := policy.sample()) == batch[1]).float()
    return {"loss": -((reward - reward.mean()) * policy.log_prob(action)).mean()}


def likelihood(self, batch, stage):
    """Its loss goes below zero."""
    mean, spread = self.net(batch[0])[:, :2].unbind(1)
    return {"loss": F.gaussian_nll_loss(mean, batch[0].mean(1), F.softplus(spread) + 1e-3)}


def critic(self, batch, stage):
    fake = self.generator(torch.randn(len(batch[0]), 8)).sigmoid().detach()
    return {"loss": F.softplus(-self.net(batch[0])[:, 0]).mean() + F.softplus(self.net(fake)[:, 0]).mean()}


def generator(self, batch, stage):
    return {"loss": F.softplus(-self.net(self.generator(torch.randn(len(batch[0]), 8)).sigmoid())[:, 0]).mean()}


def healthy(kind):
    adam, keywords, size = {"optimizer": {"type": "Adam", "lr": 3e-3}, "scheduler": None}, {}, 32
    forward = globals().get(kind, sharp)
    if kind == "GAN":
        forward, keywords = {"critic": critic, "generator": generator}, {"generator": mlp(8, 64)}
        adam = {"critic": {**adam, "modules": "net"}, "generator": {**adam, "modules": "generator"}}
    elif kind == "restarts":
        scheduler = {"type": "CosineAnnealingWarmRestarts", "T_0": 120}
        adam = {"optimizer": {"type": "Adam", "lr": 2e-2}, "scheduler": scheduler}
    elif kind == "tiny batches":
        size = 2
    net = mlp(
        64, 64 if kind == "reconstruct" else 10, *([nn.BatchNorm1d(48), nn.Dropout(0.2)] if kind == "BatchNorm" else [])
    )
    module = fulmen.Module(forward=forward, net=net, optim=adam, **keywords)
    module.register_buffer("beta", torch.zeros(()))
    return module, fulmen.DataModule(TensorDataset(*digits()), batch_size=size, drop_last=True)


HEALTHY = ["GAN", "curriculum", "new_task", "late_term", "policy_gradient", "likelihood", "restarts", "tiny batches"]
HEALTHY += ["BatchNorm", "reconstruct"]


def healthy_run(kind, seed, callbacks, run_dir):
    torch.manual_seed(seed)
    module, data = healthy(kind)
    return module, fit(module, data, run_dir, callbacks, steps=400, seed=seed)


if __name__ == "__main__":
    from loguru import logger

    logger.remove()
    torch.set_num_threads(1)
    clean = functools.cache(lambda task, name: final_loss(task, name, [], tempfile.mkdtemp(dir=folder)))
    with tempfile.TemporaryDirectory() as folder:
        for task, name, fault in DIVERGING:
            ratios = [
                final_loss(task, name, [Fault(fault), *more], tempfile.mkdtemp(dir=folder)) / clean(task, name)
                for more in ([], [Rollback()])
            ]
            print(f"{task}, {name}, {fault}: {ratios[0]:.3g} of the clean loss, and {ratios[1]:.3g} with Rollback")

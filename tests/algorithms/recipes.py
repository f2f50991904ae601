"""Algorithms, each written twice: for fulmen, and as a plain PyTorch step on one large batch."""

import functools
import inspect
from dataclasses import dataclass, field

import schedulefree
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from fulmen import GlobalLoss
from tests import processes
from tests.helpers import loader, trainer


def networks(dtype=torch.float64):
    torch.manual_seed(0)
    nets = nn.ModuleDict(
        {name: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for name in ("first", "second")}
    )
    nets.scale = nn.Parameter(torch.tensor(0.5))
    nets.register_buffer("queue", F.normalize(torch.randn(9, 4)))
    return nets.to(dtype)


def draw_batch(size, generator, dtype=torch.float64):
    x, z = torch.randn(2, size, 4, generator=generator, dtype=dtype)
    return {"x": x, "z": z, "y": torch.randint(4, (size,), generator=generator)}


def draw_data(sizes, dtype=torch.float64):
    """By batch, then by rank."""
    generator = torch.Generator().manual_seed(1)
    return [[draw_batch(size, generator, dtype) for size in per_rank] for per_rank in sizes]


def joined(window):
    return {key: torch.cat([batch[key] for per_rank in window for batch in per_rank]) for key in "xzy"}


# Losses that are means over samples


def critic_loss(nets, batch, step):
    fake = nets.second(batch["z"])  # Not detached: the loss must reach the critic alone all the same.
    return F.softplus(-nets.first(batch["x"])).mean() + F.softplus(nets.first(fake)).mean()


@torch.enable_grad()
def penalized_critic_loss(nets, batch, step):
    mixed = (0.3 * batch["x"] + 0.7 * nets.second(batch["z"]).detach()).requires_grad_()
    (slope,) = torch.autograd.grad(nets.first(mixed).sum(), mixed, create_graph=True)
    return critic_loss(nets, batch, step) + (slope.norm(dim=1) - 1).square().mean()


def generator_loss(nets, batch, step):
    return F.softplus(-nets.first(nets.second(batch["z"]))).mean()


def every_fifth(nets, batch, step):
    return generator_loss(nets, batch, step) if step % 5 == 4 else None


def classification(nets, batch, step):
    return F.cross_entropy(nets.first(batch["x"]) + nets.second(batch["z"]), batch["y"])


# Losses over the whole batch. `whole` is GlobalLoss, or a plain call.


def info_nce(a, b, scale):
    logits, labels = scale * a @ b.T, torch.arange(len(a), device=a.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def clip(nets, batch, step, whole):
    a, b = F.normalize(nets.first(batch["x"])), F.normalize(nets.second(batch["z"]))
    return whole(info_nce, a, b, nets.scale.exp())


def clip_with_captured_scale(nets, batch, step, whole):
    return whole(lambda a, b: info_nce(a, b, nets.scale.exp()), nets.first(batch["x"]), nets.second(batch["z"]))


def vicreg(nets, batch, step, whole):
    def loss(views):
        spread = sum(F.relu(1 - (view.var(0, correction=0) + 1e-2).sqrt()).mean() for view in views.values())
        covariance = sum(view.T.cov(correction=0).triu(1).square().sum() for view in views.values())
        return {"loss": F.mse_loss(*views.values()) + spread + covariance, "log": {"spread": spread}}

    return whole(loss, {key: nets.first(batch[key]) for key in "xz"})


def moco(nets, batch, step, whole):
    def loss(queries, keys):
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ nets.queue.T], 1) / 0.5
        nets.queue = torch.cat([nets.queue, keys])[-9:]
        return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))

    return whole(loss, F.normalize(nets.first(batch["x"])), F.normalize(nets.second(batch["z"])).detach())


def two_denominators(nets, batch, step, whole):
    def loss(errors, kept, distances):
        return errors.sum() / kept.sum().clamp(min=1) + distances.mean()

    kept = batch["y"] > 1
    errors = F.cross_entropy(nets.first(batch["x"]), batch["y"], reduction="none") * kept
    return whole(loss, errors, kept, (nets.second(batch["z"]) - batch["x"]).square().sum(1))


def relativistic_critic(nets, batch, step, whole):
    real, fake = nets.first(batch["x"]), nets.first(nets.second(batch["z"]))
    return whole(lambda real, fake: F.softplus(fake.mean() - real).mean(), real, fake)


def feature_matching(nets, batch, step, whole):
    real, fake = nets.first(batch["x"]), nets.first(nets.second(batch["z"]))
    return whole(lambda real, fake: F.mse_loss(real.mean(0), fake.mean(0)), real, fake)


class SAM(torch.optim.SGD):
    def __init__(self, params, lr, momentum=0.0, rho=0.05):
        super().__init__(params, lr, momentum)
        self.rho = rho

    @torch.no_grad()
    def step(self, closure):
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        before, norm = [p.clone() for p in weights], nn.utils.get_total_norm([p.grad for p in weights])
        for p in weights:
            p.add_(p.grad * self.rho / (norm + 1e-12))
        with torch.enable_grad():
            closure()
        for p, value in zip(weights, before, strict=True):
            p.copy_(value)
        super().step()


MOMENTUM = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
LBFGS = functools.partial(torch.optim.LBFGS, lr=0.2, max_iter=3, history_size=4)
LINE_SEARCH = functools.partial(torch.optim.LBFGS, max_iter=2, history_size=4, line_search_fn="strong_wolfe")
SHARPNESS = functools.partial(SAM, lr=0.1, momentum=0.9)
SCHEDULE_FREE = functools.partial(schedulefree.AdamWScheduleFree, lr=0.02, warmup_steps=2)


@dataclass
class Recipe:
    """With several losses, each is a phase that trains the network of its name."""

    losses: dict
    optimizers: list = field(default_factory=lambda: [MOMENTUM, MOMENTUM])

    @property
    def can_be_sharded(self):
        return all(optimizer is MOMENTUM for optimizer in self.optimizers)

    def module(self, nets=None, wrap=functools.partial, **keywords):
        forward = {name: wrap(functools.partial(_forward, loss)) for name, loss in self.losses.items()}
        optim = {
            name: {"optimizer": optimizer, "scheduler": None, **({"modules": f"nets.{name}"} if name else {})}
            for name, optimizer in zip(self.losses, self.optimizers, strict=False)
        }
        forward, optim = forward.get("", forward), optim.get("", optim)
        nets = networks() if nets is None else nets
        nets.scale.requires_grad_("" in self.losses)
        return fulmen.Module(forward=forward, optim=optim, nets=nets, **keywords)

    def by_hand(self, windows, nets=None):
        nets = networks() if nets is None else nets
        parts = [nets[name] if name else nets for name in self.losses]
        optimizers = [build(part.parameters()) for build, part in zip(self.optimizers, parts, strict=False)]
        _switch(optimizers, "train")
        for step, window in enumerate(windows):
            for loss, optimizer in zip(self.losses.values(), optimizers, strict=True):
                closure = functools.partial(_closure, loss, nets, joined(window), step)
                if isinstance(optimizer, torch.optim.LBFGS):
                    optimizer.step(closure)
                elif closure() is not None:
                    optimizer.step(closure) if isinstance(optimizer, SAM) else optimizer.step()
        _switch(optimizers, "eval")
        return nets


def _switch(optimizers, mode):
    for optimizer in optimizers:
        getattr(optimizer, mode, list)()


def _loss(function, nets, batch, step, whole):
    return function(nets, batch, step, *[whole][: len(inspect.signature(function).parameters) - 3])


def _forward(function, self, batch, stage):
    return {"loss": _loss(function, self.nets, batch, self.global_step, GlobalLoss)}


def _closure(function, nets, batch, step):
    nets.zero_grad()
    loss = _loss(function, nets, batch, step, lambda function, *args: function(*args))
    loss = loss["loss"] if isinstance(loss, dict) else loss
    if loss is not None:
        loss.backward()
    return loss


RECIPES = {
    "gan": Recipe({"first": critic_loss, "second": generator_loss}),
    "gradient penalty": Recipe({"first": penalized_critic_loss, "second": generator_loss}),
    "five to one": Recipe({"first": critic_loss, "second": every_fifth}),
    "lbfgs": Recipe({"": classification}, [LBFGS]),
    "line search": Recipe({"": classification}, [LINE_SEARCH]),
    "sam": Recipe({"": classification}, [SHARPNESS]),
    "clip": Recipe({"": clip}),
    "captured scale": Recipe({"": clip_with_captured_scale}),
    "vicreg": Recipe({"": vicreg}),
    "moco": Recipe({"": moco}),
    "two denominators": Recipe({"": two_denominators}),
    "global phases": Recipe({"first": relativistic_critic, "second": feature_matching}),
    "closure phases": Recipe({"first": relativistic_critic, "second": generator_loss}, [SHARPNESS, LBFGS]),
    "clip with sam": Recipe({"": clip}, [SHARPNESS]),
    "schedule-free": Recipe({"": classification}, [SCHEDULE_FREE]),
    "schedule-free clip": Recipe({"": clip}, [SCHEDULE_FREE]),
}


def own_batches(data):
    return loader([per_rank[processes.rank()] for per_rank in data])


def windows_of(data, window, epochs=1):
    return [data[start : start + window] for start in range(0, len(data), window)] * epochs


def train(module, data, window=1, **flags):
    run = trainer(**{"max_epochs": 1, "accumulate_grad_batches": window, **flags})
    run.fit(module, own_batches(data))
    return processes.whole_weights(module.nets)

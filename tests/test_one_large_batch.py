"""Promise 1, on drawn configurations: any split gives the update that a plain loop makes on one large batch."""

import math
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as lrs

import fulmen
from tests import processes
from tests.helpers import Rates, assert_same, loader, slow, trainer

OPTIMIZERS = [
    {"type": "SGD", "lr": 0.1},
    {"type": "SGD", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    {"type": "AdamW", "lr": 0.01},
    {"type": "Adagrad", "lr": 0.05},
    {"type": "RMSprop", "lr": 0.005},
]
SCHEDULERS = {
    "CosineAnnealingLR": lambda o, steps: lrs.CosineAnnealingLR(o, steps),
    "LinearLR": lambda o, steps: lrs.LinearLR(o, 1.0, 0.0, steps),
    "ExponentialLR": lambda o, steps: lrs.ExponentialLR(o, 0.9),
    "ConstantLR": lambda o, steps: lrs.ConstantLR(o, 1.0),
    "OneCycleLR": lambda o, steps: lrs.OneCycleLR(
        o, o.defaults["lr"], steps, cycle_momentum=bool({"momentum", "betas"} & o.defaults.keys())
    ),
}
LAYERS = ("a", "b", "c")


@dataclass
class Case:
    optim: dict
    window: int
    limits: dict
    named: bool
    micro_batch_size: object
    data: list  # By batch, then by rank.


def draw(seed, ranks=1, sharded=False):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count = rng.randint(1, 3)
    optim = {
        f"opt{index}": {
            **({"modules": f"net.{LAYERS[index]}"} if index < count - 1 else {}),
            "optimizer": rng.choice(OPTIMIZERS),
            "scheduler": {"type": rng.choice(list(SCHEDULERS)), "warmup": rng.choice([0, 0, 1, 3])},
            "interval": rng.choice(["step", "step", "epoch"]),
            "scheduler_frequency": rng.choice([1, 1, 2]),
            "frequency": rng.choice([1, 1, 2, 3]),
            "gradient_clip_val": rng.choice([0, 0.05, 10]),
            "gradient_clip_algorithm": rng.choice(["norm", "value"]),
        }
        for index in range(count)
    }

    def batch(silent):
        size = rng.randint(1, 6)
        target = torch.randint(3, (size, 2), generator=generator)
        target[torch.rand(size, 2, generator=generator) < rng.choice([0, 0.5, 0.5, 1])] = -100
        return {"x": torch.randn(size, 2, 4, generator=generator).double(), "y": target, "silent": silent}

    named = rng.random() < 0.4
    silences = [rng.choice(["", "", *optim]) if named else "" for _ in range(rng.randint(1, 9))]
    limits = rng.choice([{"max_epochs": 3}, {"max_steps": rng.randint(1, 12)}, {"max_epochs": 2, "max_steps": 5}])
    micro_batch_size = rng.choice([None, None, 1, 2, 4, 3 if sharded else "auto"])
    data = [[batch(silent) for _ in range(ranks)] for silent in silences]
    return Case(optim, rng.randint(1, 4), limits, named, micro_batch_size, data)


def network():
    torch.manual_seed(0)
    return nn.ModuleDict({"a": nn.Linear(4, 5), "b": nn.Linear(5, 5), "c": nn.Linear(5, 3)}).double()


def token_loss(net, x, y, smoothing=0.0):
    """A sum over a count, so that a batch with no token has NaN for a gradient too."""
    logits = net["c"](net["b"](net["a"](x).tanh()).tanh()).flatten(0, 1)
    return F.cross_entropy(logits, y.flatten(), label_smoothing=smoothing, reduction="sum") / (y >= 0).sum()


def forward(self, batch, stage):
    x, y = batch["x"], batch["y"]
    losses = {name: token_loss(self.net, x, y, index / 10) for index, name in enumerate(self.names)}
    losses.pop(batch["silent"], None)
    return {"loss": losses if self.names else token_loss(self.net, x, y), "num_items": (y >= 0).sum()}


def timeline(case):
    """(epoch, batch, names of the due optimizers) for the whole run, by walking through it."""
    events, steps = [], 0
    for epoch in range(case.limits.get("max_epochs", 1000)):
        for index in range(len(case.data)):
            is_last = index == len(case.data) - 1
            due = [n for n, e in case.optim.items() if is_last or (index + 1) % (case.window * e["frequency"]) == 0]
            events.append((epoch, index, due))
            steps += bool(due)
            if steps == case.limits.get("max_steps"):
                return events
    return events


class PlainOptimizer:
    def __init__(self, name, entry, parameters, events):
        self.entry, self.parameters, self.waiting, self.rates, self.ticks = entry, parameters, [], [], 0
        settings = dict(entry["optimizer"])
        self.optimizer = getattr(torch.optim, settings.pop("type"))(parameters, **settings)
        due = sum(name in names for *_, names in events) if entry["interval"] == "step" else events[-1][0] + 1
        self.warmup = entry["scheduler"]["warmup"]
        steps = max(1, math.ceil(due / entry["scheduler_frequency"]) - self.warmup)
        self.scheduler = SCHEDULERS[entry["scheduler"]["type"]](self.optimizer, steps)
        self.last_position = steps - 1

    def gather(self, net, batches, smoothing):
        """All batches between two updates saw the same weights, so they are joined into one."""
        x, y = (torch.cat([batch[key] for batch in batches] or [torch.empty(0)]) for key in "xy")
        if tokens := int((y >= 0).sum()):
            self.waiting.append((tokens, torch.autograd.grad(token_loss(net, x, y, smoothing), self.parameters)))

    def step(self):
        waiting, self.waiting = self.waiting, []
        if not waiting:  # A schedule that must end with the run moves all the same.
            has_length = self.entry["scheduler"]["type"] not in ("ExponentialLR", "ConstantLR")
            self.ticks += self.entry["interval"] == "step" and has_length
            return
        for index, parameter in enumerate(self.parameters):
            parameter.grad = sum(tokens * found[index] for tokens, found in waiting) / sum(n for n, _ in waiting)
        if limit := self.entry["gradient_clip_val"]:
            getattr(nn.utils, f"clip_grad_{self.entry['gradient_clip_algorithm']}_")(self.parameters, limit)
        group, position = self.optimizer.param_groups[0], self.ticks // self.entry["scheduler_frequency"]
        while self.scheduler.last_epoch < min(position - self.warmup, self.last_position):
            self.scheduler.step()
        scheduled = group["lr"]
        if position < self.warmup:
            group["lr"] = self.entry["optimizer"]["lr"] * (position + 1) / self.warmup
        self.rates.append(group["lr"])
        self.optimizer.step()
        group["lr"] = scheduled
        self.ticks += self.entry["interval"] == "step"


def plain_loop(case):
    net, events = network(), timeline(case)
    layers = [[LAYERS[index]] for index in range(len(case.optim) - 1)] + [LAYERS[len(case.optim) - 1 :]]
    optimizers = {
        name: PlainOptimizer(name, entry, [p for layer in owned for p in net[layer].parameters()], events)
        for (name, entry), owned in zip(case.optim.items(), layers, strict=True)
    }
    since_update = []
    for _, index, due in events:
        since_update += case.data[index]
        if due:
            for number, (name, optimizer) in enumerate(optimizers.items()):
                optimizer.gather(net, [b for b in since_update if b["silent"] != name], number / 10 * case.named)
            for name in due:
                optimizers[name].step()
            since_update = []
        for optimizer in optimizers.values():
            optimizer.ticks += optimizer.entry["interval"] == "epoch" and index == len(case.data) - 1
    return net, [optimizer.rates for optimizer in optimizers.values()], sum(bool(due) for *_, due in events)


def with_fulmen(case, **flags):
    names = list(case.optim) if case.named else []
    module = fulmen.Module(
        forward=forward, net=network(), optim=case.optim, names=names, micro_batch_size=case.micro_batch_size
    )
    rates = Rates()
    run = trainer(accumulate_grad_batches=case.window, callbacks=[rates], **case.limits, **flags)
    run.fit(module, loader([per_rank[processes.rank()] for per_rank in case.data]))
    assert module.skipped_updates == 0
    return processes.whole_weights(module.net), rates.seen, run.global_step


def check(found, case):
    net, rates, steps = plain_loop(case)
    assert found[2] == steps
    assert found[1] == [pytest.approx(expected, rel=1e-9, abs=1e-15) for expected in rates]
    assert_same(found[0], net, rtol=1e-7, atol=1e-8)


pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


@pytest.mark.quick_cases(8)
@pytest.mark.parametrize("seed", [*range(50), *map(slow, range(50, 80))])
def test_one_process(seed):
    check(with_fulmen(draw(seed)), draw(seed))


def run_cases(strategy, seeds):
    return [with_fulmen(draw(seed, 2, strategy == "fsdp"), **processes.flags_for(strategy)) for seed in seeds]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("strategy", "seeds"),
    [("ddp", range(100, 120)), ("fsdp", range(200, 203)), slow("ddp", range(120, 140)), slow("fsdp", range(203, 220))],
)
def test_two_ranks(strategy, seeds):
    for results in processes.on_kept_ranks(run_cases, strategy, seeds):
        for seed, found in zip(seeds, results, strict=True):
            check(found, draw(seed, 2, strategy == "fsdp"))

"""How often the host waits for the device. `test_second_device.py` runs this file, with the plugin."""

import copy

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from fulmen import callbacks as cb
from tests.device import second
from tests.helpers import Rows, assert_same, batches, classifier, classify, loader, mlp, sgd, trainer
from tests.run.stops import FLAGS

UPDATES = 8


def test_the_device_refuses_cpu_tensors_counts_waits_and_draws_apart():
    here, state = torch.ones(3, device=second.DEVICE), torch.get_rng_state()
    with pytest.raises(RuntimeError, match="same device"):
        here + torch.ones(3)
    before, norm = len(second.waits), nn.BatchNorm1d(1).to(second.DEVICE)
    start = len(second.waits)
    norm(torch.dropout(here, 0.01, True)[:, None] * 10)
    assert len(second.waits) == start > before and torch.equal(torch.get_rng_state(), state)
    assert norm.running_mean.item() > 0.5 and len(second.waits) == start + 1


class Count(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 17:
            second.waits.clear()
        if trainer.global_step == 17 + UPDATES:
            self.found, trainer.should_stop = getattr(self, "found", list(second.waits)), True

    def on_train_start(self, trainer, module):
        def transfer(batch, *args, **options):  # Pinned memory needs no wait.
            count, moved = len(second.waits), move(batch, *args, **options)
            del second.waits[count:]
            return moved

        move, trainer.strategy.batch_to_device = trainer.strategy.batch_to_device, transfer


def whole_batch(self, batch, stage):
    def loss(logits, labels, scale):
        return nn.functional.cross_entropy(logits * scale, labels)

    return {"loss": fulmen.GlobalLoss(loss, self.net(batch[0]), batch[1], self.net[0].weight.mean())}


def padded(self, batch, stage):
    return {"loss": nn.functional.cross_entropy(self.net(batch[0]), batch[1], ignore_index=0, label_smoothing=0.1)}


def probe(name):
    return cb.OnlineProbe(name, "preds", "target", nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)))


CASES = {
    "plain": dict,
    "two optimizers": lambda: {"module": {"optim": {"first": {"modules": "net.1"}, "rest": {}}}},
    "micro-batches": lambda: {"module": {"micro_batch_size": 2}},
    "auto": lambda: {"module": {"micro_batch_size": "auto"}},
    "passes": lambda: {"data": {"global_batch_size": 12}, "deterministic": True},
    "probes": lambda: {"callbacks": [probe("a"), probe("b")]},
    "a probe in passes": lambda: {"callbacks": [probe("a")], "data": {"global_batch_size": 12}},
    "a probe in passes, in a fixed order": lambda: {"callbacks": [probe("a")], **CASES["passes"]()},
    "a probe with accumulation": lambda: {"callbacks": [probe("a")], "accumulate_grad_batches": 2},
    "watchers": lambda: {
        "callbacks": [
            cb.OnlineKNN("knn", "preds", "target"),
            cb.RankMe("rank", "preds"),
            cb.GradientNorm(),
            cb.Throughput(),
        ]
    },
    "steerers": lambda: {"callbacks": [cb.EMA("net"), cb.SkipSpikes(4, sigma=99), cb.WeightDecaySchedule(0, 1)]},
    "a global loss": lambda: {"module": {"forward": whole_batch, "micro_batch_size": 2}},
    "phases": lambda: {
        "module": {
            "forward": {"first": classify, "rest": classify},
            "optim": {"first": {"modules": "net.1"}, "rest": {}},
        }
    },
    "padded labels": lambda: {"module": {"forward": padded, "micro_batch_size": 2}},
    "no check": lambda: {"module": {"on_nonfinite": "ignore"}},
}
PER_UPDATE = {"no check": 0, "phases": 2}  # A phase is an update of its own optimizer.


@pytest.mark.parametrize("case", CASES)
def test_one_wait_per_update(case):
    given, count = CASES[case](), Count()
    module = classifier(net=nn.Sequential(nn.BatchNorm1d(4), mlp()), **given.pop("module", {}))
    data = fulmen.DataModule(TensorDataset(*batches([480])[0]), batch_size=4, **given.pop("data", {}))
    callbacks = [count, *given.pop("callbacks", [])]
    fulmen.fit(module, data, run_dir="run", max_epochs=1, gradient_clip_val=1, callbacks=callbacks, **given, **FLAGS)
    assert len(count.found) == UPDATES * PER_UPDATE.get(case, 1), sorted(set(count.found))


@pytest.mark.parametrize(("size", "micro"), [(24, None), (24, 2), (2, None)])
def test_counts_that_stay_on_the_device_give_one_large_batch(size, micro):
    (x, y), net = batches([24])[0], mlp()
    module, rows = classifier(forward=padded, optim=sgd(), micro_batch_size=micro), TensorDataset(x, y)
    data = fulmen.DataModule(rows, rows, batch_size=size, shuffle=False)
    result = fulmen.fit(module, data, run_dir="run", max_epochs=2, accumulate_grad_batches=24 // size, **FLAGS)
    optimizer, by_hand = torch.optim.SGD(net.parameters(), lr=0.1), classifier(net=net)
    for _ in range(2):
        optimizer.zero_grad()
        padded(by_hand, (x, y), "fit")["loss"].backward()
        optimizer.step()
    assert_same(module.cpu().net, net)
    assert result.metrics["val_loss"] == pytest.approx(padded(by_hand, (x, y), "fit")["loss"].item(), rel=1e-5)


@pytest.mark.parametrize("batching", [{}, {"global_batch_size": 8}])
def test_a_probe_that_never_waits_skips_an_infinite_loss_with_a_finite_gradient(batching, said):
    head, loss = nn.Linear(3, 3), lambda preds, target: preds.square().mean() + torch.inf
    before, data = copy.deepcopy(head), fulmen.DataModule(TensorDataset(*batches([16])[0]), batch_size=4, **batching)
    trainer(max_epochs=1, callbacks=cb.OnlineProbe("probe", "preds", "target", head, loss)).fit(classifier(), data)
    assert_same(head.cpu(), before, exactly=True)
    assert len(said["WARNING"]) == 1 and "not finite" in said["WARNING"][0]


@pytest.mark.parametrize(("accumulation", "in_passes"), [(1, False), (2, False), (2, True)])
def test_a_probe_that_never_waits_learns_what_a_plain_loop_does(accumulation, in_passes, said):
    """Some batches have no label, and one has a NaN."""

    def forward(self, batch, stage):
        return {"loss": self.net(batch[0].nan_to_num()).mean(), "x": batch[0], "y": batch[1]}

    data, (head, expected) = batches([4] * 8), (nn.Sequential(nn.BatchNorm1d(4), mlp()) for _ in range(2))
    data[0][1][:2], data[2][1][:], data[3][1][:], data[4][1][:], data[7][0][0, 0] = -100, -100, -100, -100, torch.nan
    optim, rows = {"optimizer": {"type": "AdamW", "lr": 0.1}, "scheduler": None}, Rows()
    flags = {"accumulate_grad_batches": 1 if in_passes else accumulation, "logger": rows, "log_every_n_steps": 1}
    samples = TensorDataset(*map(torch.cat, zip(*data, strict=True)))
    passes = fulmen.DataModule(samples, batch_size=4, global_batch_size=8, shuffle=False)
    running = trainer(
        max_epochs=1, callbacks=cb.OnlineProbe("probe", "x", "y", head, optim=optim), deterministic=in_passes, **flags
    )
    running.fit(classifier(forward=forward), passes if in_passes else loader(data))
    optimizer, losses = torch.optim.AdamW(expected.parameters(), 0.1), []
    for start in range(0, 8 - accumulation, accumulation):
        window = data[start : start + accumulation]
        logits, labels = torch.cat([expected(x) for x, _ in window]), torch.cat([y for _, y in window])
        if (labels >= 0).any():
            losses.append(nn.functional.cross_entropy(logits, labels))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    found, wanted = (list(one.parameters()) if in_passes else one for one in (head.cpu(), expected))
    assert_same(found, wanted, atol=1e-4, rtol=1e-4)  # Passes keep only the first one's statistics.
    logged = [value for value in rows.column("train_probe_loss") if value == value]
    assert logged == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    assert len(said["WARNING"]) == 1 and "not finite" in said["WARNING"][0]


class LikeCudnn(nn.GRU):
    """It takes a seed from the device's generator only when that has been set, as cuDNN's dropout does."""

    def __init__(self):
        super().__init__(4, 4, num_layers=2, dropout=0.5)
        self.hidden, self.times_set = torch.Generator(), None

    def forward(self, x):
        if self.training and self.times_set != len(second.settings):
            self.times_set = len(second.settings)
            self.hidden.manual_seed(int(torch.randint(2**30, (), device=x.device)))
        return x * (torch.rand(x.shape, generator=self.hidden) < 0.5).to(x.device) if self.training else x


def test_dropout_in_a_recurrent_layer_is_the_same_after_validating_and_after_a_resume():
    def trained(run_dir, stops, val):
        for steps in stops:
            module = classifier(net=nn.Sequential(LikeCudnn(), mlp()), optim=sgd())
            data = fulmen.DataModule(TensorDataset(*batches([16])[0]), val, batch_size=4)
            fulmen.fit(module, data, run_dir=run_dir, max_steps=steps, **FLAGS)
        return module.net[-1]

    whole = trained("whole", [10], None)
    assert_same(trained("watched", [10], TensorDataset(*batches([4])[0])), whole, exactly=True)
    assert_same(trained("resumed", [6, 10], None), whole, exactly=True)


@pytest.mark.parametrize(("optimizer", "is_recurrent"), [("AdamW", False), ("SGD", False), ("AdamW", True)])
def test_a_run_names_what_adds_a_wait(optimizer, is_recurrent, said):
    watcher = cb.OnlineProbe("p", "preds", "target", nn.Linear(3, 3), optim={"optimizer": {"type": optimizer, "lr": 1}})
    module = classifier(net=nn.Sequential(LikeCudnn() if is_recurrent else nn.Identity(), mlp()))
    trainer(max_epochs=2, callbacks=watcher).fit(module, loader(batches([4, 4])))
    named = [text.partition(":")[0] for text in said["INFO"] if "for the device" in text]
    assert named == ["p"] * (optimizer == "SGD") + ["net.0"] * is_recurrent


class OnTheHost(nn.Linear):
    """As for a table that is too large for the device."""

    def _apply(self, change, recurse=True):
        return self

    def forward(self, x):
        return super().forward(x.cpu()).to(x.device)


@pytest.mark.parametrize("passes", [{}, {"global_batch_size": 8, "batch_size": 4}])
def test_a_parameter_that_stays_on_the_cpu_trains_and_resumes(passes):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(OnTheHost(4, 4), mlp())

    ((x, y),), expected = batches([24]), network()
    for epochs in (1, 2):
        module = classifier(net=network(), optim={"optimizer": {"type": "AdamW", "lr": 0.1}, "scheduler": None})
        data = fulmen.DataModule(TensorDataset(x, y), **{"batch_size": 8, "shuffle": False, **passes})
        flags = {"gradient_clip_val": 0.1, "deterministic": True, "callbacks": cb.GradientNorm(every_n_steps=1)}
        fulmen.fit(module, data, run_dir="run", max_epochs=epochs, **flags, **FLAGS)
    optimizer = torch.optim.AdamW(expected.parameters(), 0.1)
    for rows, labels in [*zip(x.split(8), y.split(8), strict=True)] * 2:
        nn.functional.cross_entropy(expected(rows), labels).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(module.net, expected, atol=1e-4, rtol=1e-4)

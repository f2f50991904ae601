"""Planted faults. The run names each when it happens, and ends with the bits that it has without the examination."""

import math
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from loguru import logger
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

import fulmen
from fulmen.callbacks import SkipSpikes
from fulmen.engine.diagnosis import incidents
from tests.diagnosis.jobs import BAD, Applied, Plain, classify, fit, in_order, network, own, table
from tests.helpers import Stream, assert_same, fp16, sgd, slow, trainer
from tests.processes import flags_for, on_kept_ranks, whole_weights

NAN = math.nan


class Fault(NamedTuple):
    job: object  # It returns the module, the data and any options.
    sample: object = BAD
    cause: str | None = "input"
    layer: str | None = None
    step: int | None = 2  # None: wherever the order has put the sample.


def root(x):
    return x.abs().sqrt()


def blank_sample():
    data = table()
    data.tensors[0][BAD] = 0
    return data


def without_bias(*layers):
    net = network(*layers)
    net[1].bias = None
    return net


def contrastive(self, batch, stage):
    def info_nce(a, b):
        return F.cross_entropy(a @ b.T, torch.arange(len(a)))

    return {"loss": fulmen.GlobalLoss(info_nce, self.net(batch[0]), self.net(batch[0].flip(1)))}


def spread(self, batch, stage):
    return {"loss": fulmen.GlobalLoss(lambda a: (1 - a.std(0)).square().mean(), self.net(batch[0]))}


def regress(self, batch, stage):
    return {"loss": F.mse_loss(self.net(batch[0])[:, 0].squeeze(), batch[1])}


def masked(self, batch, stage):
    is_known = ~batch[1].isnan()
    return {"loss": ((self.net(batch[0])[:, 0] - batch[1].nan_to_num()).square() * is_known).mean()}


def with_targets(data, missing):
    x, y = data.tensors
    return TensorDataset(x, y.float().index_fill(0, torch.tensor(missing), NAN))


def logarithm(self, batch, stage):
    return {"loss": classify(self, batch, stage)["loss"] + (batch[0][:, 1] + 5).log().mean()}


def two_phases():
    def first(self, batch, stage):
        return {"loss": self.other(torch.ones(len(batch[0]), 1)).square().mean()}

    optim = {"first": sgd(modules="other"), "second": sgd(modules="net")}
    net = network()
    return own(net, {"first": first, "second": classify}, other=nn.Linear(1, 1), optim=optim)


def by_label(samples):
    return default_collate(sorted(samples, key=lambda sample: int(sample[1])))


class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        x, y = nan_table()[index]
        return x + torch.randn(4) / 9, y


def time_major(samples):
    x, y = default_collate(samples)
    return x.T, y


def of_columns(self, batch, stage):
    return classify(self, (batch[0].T, batch[1]), stage)


class Annealing:
    calls = 0

    def __call__(self):
        self.calls += 1
        return min(1, self.calls / 20)


def annealed(self, batch, stage):
    return {"loss": self.weight() * classify(self, batch, stage)["loss"]}


def with_gaps():
    return [None if index % 8 == 1 else sample for index, sample in enumerate(nan_table())]


def without_gaps(samples):
    return default_collate([sample for sample in samples if sample is not None])


def shards(data):
    parts = {f"part-{number}.tar": list(data)[12 * number : 12 * number + 12] for number in range(4)}
    return fulmen.Shards(list(parts), parts.get, shuffle_buffer=5)


def mixture(bad):
    return in_order(fulmen.Mixture({"good": table(), "web": bad}, {"good": 1, "web": 1}), steps_per_epoch=12)


def language_model():
    from tests.stand_ins import tiny_language_model

    def forward(self, batch, stage):
        return {"loss": self.lm(input_ids=batch, labels=batch).loss}

    lm, tokens = tiny_language_model(), torch.randint(100, (48, 6), generator=torch.Generator().manual_seed(0))
    tokens[BAD, 2] = 200
    lm.lm_head.weight = nn.Parameter(lm.lm_head.weight.detach().clone())
    lm.transformer.wte.weight.data[200] = 7e4  # It is finite, but not in 16 bits.
    lm.transformer.h[0].ln_1 = nn.Identity()
    lm.transformer.h[0].attn.c_attn.weight.data.abs_()
    return (
        fulmen.Module(forward=forward, lm=lm, optim=sgd(0.001)),
        in_order(list(tokens)),
        {"plugins": fp16(init_scale=8)},
    )


def spike(module, **fault):
    data = table(640, at=604, **fault)
    return module, in_order(data), {"callbacks": [SkipSpikes(window=16, sigma=6)]}


def with_bad_weight():
    net = network()
    net[3].weight.data[0, 0] = NAN
    return own(net), in_order(table()), {"max_steps": 2}


def with_huge_weights():
    net = network()
    for layer in (net[1], net[3]):
        layer.weight.data.abs_().mul_(1e25)
    return own(net), in_order(table()), {"max_steps": 2}


def nan_table():
    return table(value=NAN)


def exploding():
    return network(first=Applied(torch.exp))


FAULTS = {
    "NaN input": Fault(lambda: (own(), in_order(nan_table()))),
    "infinite input": Fault(lambda: (Plain(), in_order(table(value=math.inf)))),
    "NaN target": Fault(lambda: (own(forward=regress), in_order(with_targets(table(), [BAD])))),
    "shuffled": Fault(lambda: (own(), in_order(nan_table(), shuffle=True)), step=None),
    "plain loader": Fault(lambda: (Plain(), DataLoader(nan_table(), 8, shuffle=True)), step=None),
    "plain loader's workers": Fault(
        lambda: (own(), DataLoader(nan_table(), 8, shuffle=True, num_workers=2)), step=None
    ),
    "workers": Fault(lambda: (own(), in_order(nan_table(), num_workers=1))),
    "batch sampler": Fault(
        lambda: (own(), fulmen.DataModule(nan_table(), batch_sampler=[[0, 1, 2], [30, BAD, 5], [7, 8]])), step=1
    ),
    "sorting collate": Fault(lambda: (own(), in_order(nan_table(), collate_fn=by_label))),
    "dropping collate": Fault(lambda: (Plain(), DataLoader(with_gaps(), 8, collate_fn=without_gaps))),
    "sorting after a random transform": Fault(lambda: (Plain(), DataLoader(Noisy(), 8, collate_fn=by_label))),
    "square and time-major": Fault(
        lambda: (own(forward=of_columns), in_order(nan_table(), batch_size=4, collate_fn=time_major)), step=5
    ),
    "a helper that counts its calls": Fault(lambda: (own(forward=annealed, weight=Annealing()), in_order(nan_table()))),
    "accumulation": Fault(lambda: (own(), in_order(nan_table(), batch_size=4), {"accumulate_grad_batches": 4}), step=1),
    "micro-batches": Fault(lambda: (Plain(), in_order(nan_table()), {"micro_batch_size": 3})),
    "passes": Fault(lambda: (own(), in_order(nan_table(), batch_size=2, global_batch_size=8), {"deterministic": True})),
    "BatchNorm": Fault(lambda: (own(network(nn.BatchNorm1d(16), nn.Dropout(0.5))), in_order(nan_table()))),
    "GlobalLoss": Fault(lambda: (own(forward=contrastive, micro_batch_size=4), in_order(nan_table()))),
    "a loss that needs several": Fault(lambda: (own(forward=spread), in_order(nan_table()))),
    "second phase": Fault(lambda: (two_phases(), in_order(nan_table()))),
    "stream": Fault(lambda: (own(), in_order(Stream(list(nan_table()))))),
    "plain stream": Fault(lambda: (Plain(), DataLoader(Stream(list(nan_table())), 8))),
    "Shards": Fault(lambda: (own(), in_order(shards(nan_table()), shuffle=True)), ("part-1.tar", 9), step=None),
    "Mixture": Fault(lambda: (own(), mixture(nan_table())), ("web", BAD), step=5),
    "Shards in a Mixture": Fault(lambda: (own(), mixture(shards(nan_table()))), ("web", "part-1.tar", 9), step=None),
    "overflow": Fault(lambda: (own(exploding()), in_order(table(value=100))), cause="forward", layer="net.0"),
    "overflow before BatchNorm": Fault(
        lambda: (Plain(network(nn.BatchNorm1d(16), first=Applied(torch.exp))), in_order(table(value=100))),
        cause="forward",
        layer="net.0",
    ),
    "overflow beside missing labels": Fault(
        lambda: (own(exploding(), masked, optim=sgd(1e-3)), in_order(with_targets(table(value=100), [3, 17, 18]))),
        cause="forward",
        layer="net.0",
    ),
    "fp16 overflow": Fault(
        lambda: (own(), in_order(table(value=1e6)), {"plugins": fp16(init_scale=8)}), cause="forward", layer="net.1"
    ),
    "logarithm in the loss": Fault(lambda: (own(forward=logarithm), in_order(table(value=-9))), cause="forward"),
    "NaN only in backward": Fault(
        lambda: (own(without_bias(Applied(root))), in_order(blank_sample())), cause="backward", layer="net.2"
    ),
    "backward of a plain module": Fault(
        lambda: (Plain(without_bias(Applied(root))), DataLoader(blank_sample(), 4), {"accumulate_grad_batches": 2}),
        cause="backward",
        layer="net.2",
    ),
    "transformers": Fault(language_model, cause="forward", layer="lm.transformer.h.0.attn.c_attn"),
    "wrong label": Fault(lambda: spike(own(), label=0), 604, None, "net.3", 75),
    "outlier": Fault(lambda: spike(Plain(), value=-40), 604, None, "net.1", 75),
    "NaN in a weight": Fault(with_bad_weight, None, "forward", "net.3", 0),
    "huge weights": Fault(with_huge_weights, None, "forward", "net.3", 0),
}


def run_job(job, run_dir, **more):
    module, data, *options = job()
    return module, fit(module, data, run_dir, **(options[0] if options else {}), **more)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_when_it_happens(name, said):
    job, sample, cause, layer, step = FAULTS[name]
    module, run = run_job(job, "run")
    report = run.incidents[0]
    assert report.step == run.updates.step[run.updates.skipped][0] and step in (None, report.step)
    assert (report.blamed, report.cause, report.layer) == ([] if sample is None else [sample], cause, layer), report
    assert next(iter(report.samples)) == sample or "No sample is to blame" in report.summary
    assert [report.summary in warning for warning in said["WARNING"] if "skipped" in warning] == [True]
    assert report.is_exact or name in ("GlobalLoss",)
    with mock.patch.object(incidents, "_MOST_INCIDENTS", 0):
        assert_same(module, run_job(job, "unexamined")[0], rtol=0, atol=0, equal_nan=True)
    assert fulmen.Run("unexamined").incidents == []
    assert Path("run/metrics.csv").read_text() == Path("unexamined/metrics.csv").read_text()


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", [slow(name) if number % 4 else name for number, name in enumerate(FAULTS)])
def test_explain_says_the_same_afterwards(name):
    job, sample, cause, layer, _ = FAULTS[name]
    step = run_job(job, "run")[1].incidents[0].step
    module, data, *options = job()
    report = fulmen.explain(module, data, run_dir="run", step=step, **(options[0] if options else {}))
    assert (report.blamed, report.cause, report.layer) == ([] if sample is None else [sample], cause, layer), report
    assert report.is_exact and report.step == step


def test_a_report_has_each_samples_own_loss():
    net, (x, y) = network(), nan_table()[16:24]
    report = fit(own(optim=sgd(0.0)), in_order(nan_table())).incidents[0]
    expected = dict(zip(range(16, 24), F.cross_entropy(net(x), y, reduction="none").tolist(), strict=True))
    assert report.samples == pytest.approx(expected, nan_ok=True)
    assert list(report.samples.values())[1:] == sorted(list(report.samples.values())[1:], reverse=True)


def test_a_run_examines_its_first_five_and_the_stock_trainer_warns_alike(said):
    assert len(fit(own(), in_order(nan_table()), max_epochs=7).incidents) == 5
    trainer(max_epochs=1).fit(own(), DataLoader(nan_table(), 8))
    assert ["Sample 21 is to blame" in text for text in said["WARNING"]] == [True, True]


def test_a_run_that_raises_names_the_sample_and_keeps_the_report():
    with pytest.raises(FloatingPointError, match=r"step 2 .* Sample 21 is to blame"):
        fit(own(network(nn.BatchNorm1d(16))), in_order(nan_table()), on_nonfinite="raise")
    assert fulmen.Run("run").incidents[0].blamed == [BAD] and len(fulmen.Run("run").updates) == 2
    assert fulmen.explain(own(network(nn.BatchNorm1d(16))), in_order(nan_table()), run_dir="run", step=2).blamed == [
        BAD
    ]


def test_a_forward_that_takes_only_whole_batches_is_still_skipped():
    def forward(self, batch, stage):
        return classify(self, (batch[0].view(8, 4), batch[1]), stage)

    run = fit(own(forward=forward), in_order(nan_table()))
    assert run.incidents[0].blamed == [BAD] and len(run.updates) == 6


def test_a_step_that_reads_an_iterator_is_not_run_again():
    def forward(self, batch, stage):
        return {"loss": next(self.weights) * classify(self, batch, stage)["loss"]}

    run = fit(own(forward=forward, weights=iter([1.0] * 6)), in_order(nan_table()))
    assert run.incidents[0].blamed == [BAD] and len(run.updates) == 6


def test_explain_finds_the_sample_and_the_layer_that_raise_early_in_a_window():
    def job():
        return own(network(first=nn.Embedding(48, 4))), in_order([(99 * (at == 9), 0) for at in range(48)])

    with pytest.raises(IndexError):
        fit(*job(), accumulate_grad_batches=3)
    report = fulmen.explain(*job(), run_dir="run", step=0)
    assert (report.blamed, report.layer) == ([9], "net.0")


def test_a_gradient_that_a_hook_has_spoilt_is_blamed_on_no_sample():
    class Spoiling(Plain):
        def on_after_backward(self):
            if self.global_step == 1:
                self.net[1].weight.grad[0] = NAN

    (report,) = fit(Spoiling(), in_order(table())).incidents
    assert (report.blamed, report.cause) == ([], "backward") and "hooks that change the gradients" in report.summary


def on_two_ranks(strategy, name):
    heard = []
    sink = logger.add(lambda message: heard.append(message.record["message"]), level="WARNING")

    def gathering(self, batch, stage):
        logits = self.net(batch[0])
        total = logits.detach().nan_to_num().sum()
        torch.distributed.all_reduce(total)
        return {"loss": F.cross_entropy(logits, batch[1]) + 0 * total}

    def squeezing(self, batch, stage):
        return classify(self, (batch[0].squeeze(), batch[1]), stage)

    jobs = {
        "input": lambda: (own(network(nn.BatchNorm1d(16))), in_order(nan_table(), batch_size=4)),
        "collective": lambda: (own(forward=gathering), in_order(nan_table(), batch_size=4)),
        "no single rows": lambda: (own(network(nn.Flatten()), squeezing), in_order(nan_table(), batch_size=4)),
        "backward": lambda: (Plain(without_bias(Applied(root))), DataLoader(blank_sample(), 4)),
    }
    flags = {**flags_for(strategy), "use_distributed_sampler": True}
    module, run = run_job(jobs[name], "run", **flags)
    logger.remove(sink)
    with mock.patch.object(incidents, "_MOST_INCIDENTS", 0):
        other, _ = run_job(jobs[name], "unexamined", **flags | flags_for(strategy) | {"use_distributed_sampler": True})
    assert_same(whole_weights(module), whole_weights(other), exactly=True)
    return run.incidents, heard


@pytest.mark.parametrize("name", ["input", slow("collective"), slow("no single rows"), slow("backward")])
@pytest.mark.parametrize("strategy", ["ddp", slow("fsdp")])
def test_the_sample_is_found_on_whichever_rank_had_it(strategy, name):
    (report,), heard = on_kept_ranks(on_two_ranks, strategy, name)[0]
    assert report.blamed == [BAD] and len(report.samples) == 8 and report.is_exact, report
    assert (report.cause, report.layer) == (("backward", "net.2") if name == "backward" else ("input", None))
    assert "Sample 21 is to blame" in heard[0]


# Exceptions


class Files(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index == BAD:
            raise OSError("image file is truncated")
        return table()[index]


class FileStream(IterableDataset):
    def __iter__(self):
        return map(Files().__getitem__, range(48))


def read_files(start):
    return map(Files().__getitem__, range(start, start + 16))


UNREADABLE = {
    "DataModule": (lambda: in_order(Files()), "sample 21"),
    "its workers": (lambda: in_order(Files(), num_workers=1), "sample 21"),
    "plain loader": (lambda: DataLoader(Files(), 8), "sample 21"),
    "a plain loader's workers": (lambda: DataLoader(Files(), 8, num_workers=2), "sample 21"),
    "Mixture": (lambda: in_order(fulmen.Mixture({"web": Files()}, {"web": 1})), r"sample \('web', 21\)"),
    "stream": (lambda: in_order(FileStream(), steps_per_epoch=6), "sample 21 of the stream"),
    "Shards": (lambda: in_order(fulmen.Shards([0, 100, 16], read_files), steps_per_epoch=6), "its sample 5"),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", list(UNREADABLE)[:-1])
def test_an_unreadable_sample_is_named_in_its_error(name):
    data, text = UNREADABLE[name]
    with pytest.raises(OSError, match=rf"(?s)truncated.*This came from reading {text}\..*The run was at step 2,"):
        fit(own(), data())


def test_an_unreadable_sample_of_a_shard_is_named_in_its_error():
    with pytest.raises(RuntimeError, match=r"(?s)shard 16 failed.*its sample 5\..*The run was at step \d"):
        fit(own(), in_order(fulmen.Shards([0, 16], read_files)))


@pytest.mark.parametrize("data", [in_order(table(label=7)), DataLoader(table(label=7), 8)], ids=["ours", "plain"])
def test_an_error_in_forward_names_the_batch_and_explain_the_sample(data):
    with pytest.raises(IndexError, match=r"at step 2, on the batch of samples 16, 17, 18, 19, 20, 21, 22, 23\."):
        fit(Plain(), data)
    report = fulmen.explain(Plain(), data, run_dir="run", step=2)
    assert report.blamed == [BAD] and "raises IndexError" in report.summary

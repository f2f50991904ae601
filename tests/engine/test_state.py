"""State and random draws outside the state dict, and mistakes in a module that would otherwise pass in silence."""

import copy
import dataclasses
import random

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from lightning.pytorch.strategies import DDPStrategy
from loguru import logger
from torch import nn

import fulmen
from fulmen import callbacks as cb
from tests.helpers import Plain, assert_same, batches, classifier, classify, loader, mlp, sgd, train_by_hand, trainer
from tests.processes import flags_for, on_kept_ranks, on_ranks, rank
from tests.run.stops import FLAGS, Augmented, noisy_module

DATA = batches([4] * 4)


def test_every_evaluation_draws_the_same_numbers():
    def forward(self, batch, stage):
        return classify(self, (batch[0] + torch.randn(4, 4) + random.random(), batch[1]), stage)

    reports, module = [], classifier(forward=forward, optim=sgd(0))
    run = trainer(max_epochs=3, callbacks=cb.ReportMetrics(reports.append))
    run.fit(module, loader(DATA), loader(DATA))
    (later,) = run.validate(module, loader(DATA), verbose=False)
    assert len({report["val_loss"] for report in (*reports, later)}) == 1 < len({r["train_loss"] for r in reports})


def recurrent(self, batch, stage):
    carrier = {"buffer": self.net, "tensor": self, "dict": getattr(self, "parts", {}).get("a")}[self.place]
    hidden = batch[0].mean(0) + (0 if carrier.hidden is None else carrier.hidden[-4:] / 2)
    if stage == "fit":
        carrier.hidden = torch.cat([carrier.hidden, hidden]) if self.grows else hidden
    return classify(self, (batch[0] + hidden, batch[1]), stage)


def carrying(start=None, persistent=True, place="buffer", grows=False):
    holder = mlp() if place == "buffer" else nn.Identity()
    holder.register_buffer("hidden", None if start is None else torch.zeros(start), persistent=persistent)
    extra = {"buffer": {"net": holder}, "tensor": {"hidden": torch.zeros(4)}, "dict": {"parts": {"a": holder}}}[place]
    return classifier(forward=recurrent, place=place, grows=grows, optim=sgd(), **extra)


def resumed_and_whole(make, data=DATA, flags=dict):
    ends = []
    for run_dir, steps in (("run", 3), ("run", 6), ("whole", 6)):
        fulmen.fit(module := make(), loader(data), run_dir=run_dir, max_steps=steps, **FLAGS, **flags())
        ends.append(module)
    return ends[1:]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"persistent": False},
        {"start": 4, "persistent": False},
        {"start": 4, "grows": True},
        {"place": "tensor"},
        {"start": 4, "place": "dict"},
    ],
    ids=str,
)
def test_state_that_training_changes_resumes_wherever_it_is(kind, said):
    resumed, whole = resumed_and_whole(lambda: carrying(**kind))
    assert_same(resumed, whole, exactly=True)
    assert said["WARNING"] == []


def carried_on_two_ranks(shares):
    def flags():
        return flags_for("ddp") | {"strategy": DDPStrategy(broadcast_buffers=shares)}

    warnings = []
    logger.add(warnings.append, level="WARNING")
    resumed, whole = resumed_and_whole(lambda: carrying(4), batches([4] * 4, rank()), flags)
    return resumed.state_dict(), whole.state_dict(), [str(warning) for warning in warnings]


@pytest.mark.parametrize("shares", [True, False])
def test_a_buffer_of_each_ranks_own(shares):
    resumed, whole, warnings = on_kept_ranks(carried_on_two_ranks, shares)[0]
    assert_same(resumed, whole, exactly=True)
    assert warnings == []


class SaveAfterThirdBatch(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 2:
            trainer.save_checkpoint("between.ckpt")


def resumed_between_updates(persistent):
    ends = []
    for callbacks, path in (([SaveAfterThirdBatch()], None), ([], "between.ckpt")):
        module, flags = carrying(4, persistent), {"max_epochs": 1, "accumulate_grad_batches": 2, **flags_for("ddp")}
        flags["strategy"] = DDPStrategy(broadcast_buffers=True)
        trainer(callbacks=callbacks, **flags).fit(module, loader(batches([4] * 4, rank())), ckpt_path=path)
        ends.append(module.state_dict())
    return ends


@pytest.mark.parametrize("persistent", [True, False])
def test_between_two_updates_every_rank_keeps_its_buffers(persistent):
    for whole, resumed in on_kept_ranks(resumed_between_updates, persistent):
        assert_same(resumed, whole, exactly=True)


def test_an_attribute_with_a_state_dict_resumes():
    from diffusers.training_utils import EMAModel

    class WithAverage(fulmen.Module):
        def on_train_batch_end(self, *_):
            self.average.step(self.net.parameters())

    def make():
        return WithAverage(forward=classify, net=(net := mlp()), average=EMAModel(net.parameters(), 0.5), optim=sgd())

    resumed, whole = resumed_and_whole(make)
    assert_same(resumed.average.shadow_params, whole.average.shadow_params, exactly=True)
    assert resumed.average.optimization_step == 6


class Seen:
    """No checkpoint can hold one of these."""


class Odd:
    state_dict = load_state_dict = lambda *_: {"not plain": object()}


def remembering(self, batch, stage):
    self.memory.append(Seen())
    return classify(self, (batch[0] * len(self.memory), batch[1]), stage)


def remembered_by_hand(factors):
    return train_by_hand(mlp(), [(x * factor, y) for factor, (x, y) in zip(factors, DATA * 2, strict=False)])


def fit_remembering(steps, kind=fulmen.Module, **options):
    module = kind(forward=remembering, net=mlp(), memory=[], optim=sgd())
    fulmen.fit(module, loader(DATA), max_steps=steps, **{"run_dir": "run", **FLAGS, **options})
    return module.net


def test_state_that_no_checkpoint_holds_trains_rightly_and_its_resume_is_refused(said):
    assert_same(fit_remembering(3), remembered_by_hand([1, 2, 3]))
    assert_same(fit_remembering(3), remembered_by_hand([1, 2, 3]))  # The finished run gives its result again.
    assert ["a resume will be refused" in text for text in said["WARNING"]] == [True]
    with pytest.raises(ValueError, match=r"memory holds an object of the class Seen.*on_change='warn'"):
        fit_remembering(6)
    assert_same(fit_remembering(6, run_dir="branch", branch_from="run"), remembered_by_hand([1, 2, 3, 1, 2, 3]))
    said["WARNING"].clear()
    assert_same(fit_remembering(6, on_change="warn"), remembered_by_hand([1, 2, 3, 1, 2, 3]))
    assert "would start again: memory holds an object of the class Seen" in said["WARNING"][0]


def test_a_module_that_restores_such_state_itself_resumes_without_a_word(said):
    class Restoring(fulmen.Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["seen"] = len(self.memory)

        def on_load_checkpoint(self, checkpoint):
            self.memory = [Seen() for _ in range(checkpoint["seen"])]

    fit_remembering(3, Restoring)
    assert_same(fit_remembering(6, Restoring), remembered_by_hand(range(1, 7)))
    assert said["WARNING"] == []


def test_a_hook_that_restores_something_else_does_not_hide_the_loss(said):
    class Loading(fulmen.Module):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"].pop("old", None)

    class AlsoSaving(Loading):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = 1

    fit_remembering(3, Loading)
    with pytest.raises(ValueError, match="memory holds an object of the class Seen"):
        fit_remembering(6, Loading)
    assert_same(fit_remembering(6, AlsoSaving), remembered_by_hand([1, 2, 3, 1, 2, 3]))
    assert ["would start again: memory holds" in text for text in said["WARNING"]] == [True]


def test_what_validations_add_up_over_the_run_is_lost_state():
    class WithHistory(Gathering):
        def setup(self, stage):
            self.records = []

        def on_validation_epoch_start(self):
            pass

    fulmen.fit(WithHistory(), loader(DATA), loader(DATA), max_epochs=2, run_dir="run", **FLAGS)
    with pytest.raises(ValueError, match="records holds an object of the class Seen"):
        fulmen.fit(WithHistory(), loader(DATA), loader(DATA), max_epochs=3, run_dir="run", **FLAGS)


class WithHandles(Plain):
    def on_train_epoch_start(self):
        self.handles = [self.net.register_forward_hook(lambda layer, inputs, output: output * 2)]

    def on_train_epoch_end(self):
        self.handles[0].remove()


class Gathering(Plain):
    def on_validation_epoch_start(self):
        self.records = []

    def validation_step(self, batch, index):
        self.records.append(Seen())


class GatheringInPlace(Gathering):
    def setup(self, stage):
        self.records = []

    def on_validation_epoch_start(self):
        self.records.clear()


class WithShapes(Plain):
    @dataclasses.dataclass
    class Record:
        shape: torch.Size
        device: torch.device

    def setup(self, stage):
        self.records = []

    def training_step(self, batch):
        self.records.append(self.Record(batch[0].shape, batch[0].device))
        return super().training_step(batch)["loss"] * sum(one.shape[0] for one in self.records) / 100


@pytest.mark.parametrize("kind", [WithHandles, Gathering, GatheringInPlace, WithShapes])
@pytest.mark.parametrize("stop", [4, 6])
def test_what_hooks_make_anew_or_a_checkpoint_can_hold_resumes_without_a_word(kind, stop, said):
    def fit(steps, run_dir):
        module = kind()
        fulmen.fit(module, loader(DATA), loader(DATA), max_steps=steps, run_dir=run_dir, **FLAGS)
        return module

    fit(stop, "stopped")
    assert_same(fit(10, "stopped"), fit(10, "whole"))
    assert said["WARNING"] == []


def test_objects_that_are_gone_by_the_save_or_never_change_resume_without_a_word(said):
    class Clearing(fulmen.Module):
        def on_train_epoch_end(self):
            self.memory.clear()

    for epochs in (1, 2):
        module = Clearing(forward=remembering, net=mlp(), memory=[], tools=[Seen()], optim=sgd())
        fulmen.fit(module, loader(DATA), run_dir="run", max_epochs=epochs, **FLAGS)
    assert_same(module.net, remembered_by_hand([1, 2, 3, 4] * 2))
    assert said["WARNING"] == []


def test_the_stock_trainer_refuses_a_lost_state_dict_until_the_module_answers_for_it():
    class Forgetting(fulmen.Module):
        def on_load_checkpoint(self, checkpoint):
            self.odd = Odd()

    (first := trainer(max_epochs=1)).fit(classifier(odd=Odd(), optim=sgd()), loader(DATA))
    first.save_checkpoint("saved.ckpt")
    with pytest.raises(ValueError, match=r"odd\.state_dict\(\) holds.*set it anew in on_load_checkpoint"):
        trainer(max_epochs=2).fit(classifier(odd=Odd(), optim=sgd()), loader(DATA), ckpt_path="saved.ckpt")
    module = Forgetting(forward=classify, net=mlp(), odd=Odd(), optim=sgd())
    trainer(max_epochs=2).fit(module, loader(DATA), ckpt_path="saved.ckpt")
    assert_same(module.net, train_by_hand(mlp(), DATA * 2))


def test_check_and_explain_still_work_where_state_is_lost():
    def make():
        return classifier(forward=remembering, memory=[], optim=sgd())

    report = fulmen.check(make(), loader(DATA))
    assert "memory holds an object of the class Seen" in report.findings[0]
    assert not any("checkpoint" in text for text in report.not_checked)
    fit_remembering(6)
    assert not fulmen.explain(make(), loader(DATA), run_dir="run", step=5).is_exact


def lost_on_the_second_rank():
    def forward(self, batch, stage):
        self.memory.extend([Seen()] * rank())
        return classify(self, batch, stage)

    def fit(steps):
        module = classifier(forward=forward, memory=[], optim=sgd())
        fulmen.fit(module, loader(DATA), run_dir="run", max_steps=steps, **FLAGS, **flags_for("ddp"))

    fit(1)
    with pytest.raises(ValueError, match="memory holds an object of the class Seen"):
        fit(2)


def test_all_ranks_refuse_what_one_has_lost():
    on_ranks(lost_on_the_second_rank)


def test_keywords_follow_the_device_and_keep_their_dtype():
    module = classifier(weights=torch.ones(3), teachers={"a": mlp().requires_grad_(False)})
    module.to("meta", torch.bfloat16)
    found = [module.weights, module.teachers["a"][0].weight, module.net[0].weight]
    assert [(t.device.type, t.dtype) for t in found] == [("meta", torch.float32)] * 2 + [("meta", torch.bfloat16)]
    assert module.state_dict().keys() == classifier().state_dict().keys()


@pytest.mark.gpu
def test_a_keyword_that_forward_uses_on_the_cpu_stays_usable():
    module = classifier(forward=lambda self, batch, stage: {"sum": self.table.numpy().sum()}, table=torch.ones(3))
    assert module.cuda().table.is_cuda
    assert (module(None), module.cpu().cuda().table.is_cpu) == ({"sum": 3}, True)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "hook",
    ["on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"],
)
def test_a_callbacks_draws_change_nothing_and_resume(hook):
    def run(run_dir, steps, draws):
        drawing = type(
            "Drawing", (lightning.Callback,), {hook: lambda *_: drawn.append(torch.rand(1).item() + random.random())}
        )
        module, drawn, data = noisy_module(optim=sgd()), [], fulmen.DataModule(Augmented(8), Augmented(4), batch_size=4)
        fulmen.fit(module, data, run_dir=run_dir, max_steps=steps, seed=0, callbacks=[drawing()] * draws, **FLAGS)
        return module, drawn

    (watched, drawn), (alone, _) = run("watched", 6, True), run("alone", 6, False)
    assert_same(watched, alone, exactly=True)
    assert len(set(drawn)) == len(drawn)
    (_, before), (resumed, after) = run("resumed", 2, True), run("resumed", 6, True)
    assert_same(resumed, alone, exactly=True)
    assert hook == "on_train_start" or before + after == drawn


def test_validation_does_not_rescale_an_embedding():
    def run(*val):
        torch.manual_seed(0)
        module = fulmen.Module(
            forward=lambda self, ids, _: {"loss": self.net(ids).sum()}, net=nn.Embedding(9, 4, max_norm=1)
        )
        trainer(max_epochs=2, num_sanity_val_steps=1).fit(module, loader([torch.arange(4)]), *val)
        return module

    assert_same(run(loader([torch.arange(9)])), run(), exactly=True)


def centred(self, batch, stage):
    self.net.centre.lerp_(batch[0].mean(0), 0.1)
    return classify(self, (batch[0] - self.net.centre, batch[1]), stage)


def with_centre():
    (net := mlp()).register_buffer("centre", torch.zeros(4))
    return classifier(forward=centred, net=net, optim=sgd())


def test_a_skipped_update_undoes_every_buffer():
    spoilt = copy.deepcopy(DATA)
    spoilt[1][0][0] = torch.nan
    trainer(max_epochs=1).fit(module := with_centre(), loader(spoilt))
    trainer(max_epochs=1).fit(expected := with_centre(), loader(DATA[:1] + DATA[2:]))
    assert_same(module, expected, exactly=True)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("target", [None, "teacher"])
def test_an_average_keeps_its_spectral_norm(wrap, target):
    def net():
        return nn.Sequential(wrap(nn.Linear(4, 16)), nn.Tanh(), wrap(nn.Linear(16, 3)))

    module, ema = (
        classifier(net=net(), teacher=net().requires_grad_(False), optim={"type": "Adam", "lr": 0.3}),
        cb.EMA("net", target, 0.98),
    )
    trainer(max_epochs=1, callbacks=ema).fit(module, loader(batches([4] * 80)))
    ema.copy_to(module)
    module.eval().net(DATA[0][0])
    assert [torch.linalg.matrix_norm(module.net[i].weight, 2).item() for i in (0, 2)] == pytest.approx([1, 1], abs=0.01)


class ReplacesItsHead(fulmen.Module):
    def on_fit_start(self):
        self.net[2] = nn.Linear(6, 3)


def chunked(self, batch, stage):
    self.manual_backward(classify(self, batch, stage)["loss"])
    return classify(self, batch, stage)


def frozen_parts():
    net = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Dropout(0.1), mlp())
    return classifier(net=net, teacher=copy.deepcopy(net).eval().requires_grad_(False))


def test_a_head_that_is_replaced_too_late_is_refused():
    with pytest.raises(ValueError, match=r"net\.2\.weight has joined"):
        trainer(max_epochs=1).fit(ReplacesItsHead(forward=classify, net=mlp()), loader(DATA))


def test_manual_backward_in_forward_is_refused_only_in_a_split_update():
    trainer(max_epochs=1).fit(classifier(forward=chunked), loader(DATA))
    with pytest.raises(ValueError, match="manual_backward"):
        trainer(max_epochs=1, accumulate_grad_batches=2).fit(classifier(forward=chunked), loader(DATA))


@pytest.mark.parametrize(
    ("make", "precision"),
    [(classifier, "bf16-true"), (classifier, "bf16-mixed"), (frozen_parts, 32), (with_centre, 32)],
)
def test_a_healthy_run_has_no_warning(make, precision, said):
    trainer(max_epochs=2, precision=precision).fit(make(), loader(DATA), loader(DATA))
    assert said["WARNING"] == []


class Twice(fulmen.Module):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("make", "flags", "text"),
    [
        (lambda: classifier(backbone=mlp()), {"callbacks": BackboneFinetuning(1)}, "fulmen.callbacks.Unfreeze"),
        (lambda: classifier(table=nn.Embedding(3, 3, sparse=True)), {}, "SparseAdam"),
        (lambda: Twice(forward=classify, net=mlp()), {}, "twice for one batch"),
    ],
)
def test_or_it_is_refused_with_the_fix(make, flags, text):
    with pytest.raises(ValueError, match=text):
        trainer(max_epochs=1, **flags).fit(make(), loader(DATA))


def test_a_callback_that_joins_late_gets_its_hooks():
    class Adds(lightning.Callback):
        def on_train_start(self, trainer, module):
            trainer.callbacks.append(cb.EMA("net", "teacher", 0))

    trainer(max_epochs=1, callbacks=Adds()).fit(
        module := classifier(teacher=mlp(1).requires_grad_(False)), loader(DATA)
    )
    assert_same(module.teacher, module.net)


def limits_that_are_met():
    said = []
    logger.add(said.append)
    for steps in (1, 2):
        module = classifier(net=nn.Sequential(nn.BatchNorm1d(4), mlp()))
        data = (torch.utils.data.DataLoader(Augmented(size), 2) for size in (16, 5))
        fulmen.fit(module, *data, run_dir="run", max_steps=steps, devices=2, **FLAGS)
    return sum("BatchNorm sees" in message for message in said)


def test_a_run_tells_the_limits_that_it_meets():
    assert on_ranks(limits_that_are_met)[0] == 2


class WithAttributes(fulmen.Module):
    def __init__(self, size=4):
        super().__init__(net=mlp(), optim=sgd())
        self.centre, self.scale = torch.zeros(size), 1.0

    def forward(self, batch, stage):
        self.centre[:4].lerp_(batch[0].mean(0), 0.1)
        return classify(self, ((batch[0] - self.centre[:4]) * self.scale, batch[1]), stage)

    def on_train_epoch_start(self):
        self.scale *= 0.5


@pytest.mark.parametrize("size", [4, 2**21], ids=["small", "large"])
def test_a_subclasss_tensors_and_numbers_are_state_too(size):
    spoilt = copy.deepcopy(DATA)
    spoilt[2][0][0] = torch.nan
    resumed, whole = resumed_and_whole(lambda: WithAttributes(size), spoilt)
    assert_same(resumed, whole, exactly=True)
    assert (resumed.skipped_updates, resumed.scale, resumed.centre.isfinite().all()) == (1, 0.25, True)


def test_a_teacher_under_no_grad_may_be_in_eval_mode(said):
    def forward(self, batch, stage):
        with torch.no_grad():
            target = self.teacher(batch[0])
        return {"loss": (self.net(batch[0]) - target).square().mean()}

    trainer(max_epochs=1).fit(
        classifier(forward=forward, teacher=nn.Sequential(nn.Dropout(), mlp(1)).eval()), loader(DATA)
    )
    assert said["WARNING"] == []


def test_a_large_buffer_that_forward_replaces_twice_is_saved():
    def forward(self, batch, stage):
        self.queue = self.queue + 1
        self.queue = self.queue + 1  # This tensor may take the first one's place in memory.
        return classify(self, batch, stage)

    for steps in (1, 2):
        module = classifier(forward=forward)
        module.register_buffer("queue", torch.zeros(2**20 + 1), persistent=False)
        fulmen.fit(module, loader(batches([2, 2])), run_dir="run", max_steps=steps, enable_progress_bar=False)
    assert module.queue[0] == 4

"""Programs that would train wrongly in silence: each is put right, or refused beside a neighbour that runs."""

import copy
import shutil

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MeanMetric, MeanSquaredError

import fulmen
from tests.helpers import Plain, Stream, assert_same, batches, classifier, classify, loader, mlp, sgd, trainer
from tests.processes import flags_for, on_kept_ranks, on_ranks, rank
from tests.run.stops import FLAGS

DATA = batches([4] * 4)
((X, Y),) = batches([16])
IDS = torch.randint(8, (4, 40), generator=torch.Generator().manual_seed(0))


def pretrained(name="GPT2", **options):
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    shutil.rmtree(name, ignore_errors=True)  # Earlier models may have mapped the file, so it must not be written over.
    transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{name}Config")(**sizes)).save_pretrained(name)
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def language_loss(self, batch, stage):
    return {"loss": self.net(input_ids=batch, labels=batch).loss}


def fit(module, data=None, val=None, **flags):
    (used := trainer(**{"max_epochs": 2, **flags})).fit(module, data or loader(DATA), val)
    return used


# Pretrained models


def test_a_pretrained_model_trains_with_its_dropout_and_a_teacher_without(said):
    modes = []

    def forward(self, batch, stage):
        with torch.no_grad():
            target = self.teacher(batch).logits
        modes.append((self.net.training, self.teacher.training, self.other.training))
        return {"loss": F.mse_loss(self.net(batch).logits, target + self.other(torch.ones(4)).sum())}

    module = fulmen.Module(forward=forward, net=pretrained(), teacher=pretrained(), other=mlp().eval())
    fit(module, loader([IDS]))
    assert modes[-2:] == [(True, False, False)] * 2
    assert not module.net.training and said["WARNING"] == []


def test_it_equals_a_model_that_was_put_in_train_mode_and_a_hook_can_still_call_eval():
    class Calm(lightning.Callback):
        def on_fit_start(self, trainer, module):
            module.net.eval()

    modules = [fulmen.Module(forward=language_loss, net=net, optim=sgd()) for net in (pretrained() for _ in range(3))]
    modules[1].train()
    for module, callbacks in zip(modules, ([], [], [Calm()]), strict=True):
        torch.manual_seed(0)
        fit(module, loader([IDS]), callbacks=callbacks, max_epochs=1)
    assert_same(modules[0], modules[1], exactly=True)
    optimizer = torch.optim.SGD((net := pretrained()).parameters(), lr=0.1)
    net(input_ids=IDS, labels=IDS).loss.backward()
    optimizer.step()
    assert_same(modules[2].net, net)


def test_16_bit_parameters_train_only_if_the_precision_says_so():
    module = fulmen.Module(forward=language_loss, net=pretrained(dtype=torch.bfloat16))
    before = copy.deepcopy(module.net)
    with pytest.raises(ValueError, match=r"\.float\(\).*bf16-mixed"):
        fit(module, loader([IDS]))
    assert_same(module.net, before, exactly=True)
    assert fit(module, loader([IDS]), precision="bf16-true").global_step == 2


def test_lora_on_a_frozen_bfloat16_base(said):
    peft = pytest.importorskip("peft")
    net = peft.get_peft_model(pretrained("Llama", dtype=torch.bfloat16), peft.LoraConfig(lora_dropout=0.1))
    fit(fulmen.Module(forward=language_loss, net=net, micro_batch_size=2), loader([IDS] * 2), accumulate_grad_batches=2)
    assert all(one.any() for name, one in net.named_parameters() if "lora_B" in name) and said["WARNING"] == []


def test_bf16_true_keeps_rotary_frequencies_and_takes_a_buffer_that_cannot_stay():
    module = fulmen.Module(forward=language_loss, net=pretrained("Llama"))
    fit(module, loader([IDS]), precision="bf16-true")
    assert_same(module.net.model.rotary_emb.inv_freq, pretrained("Llama").model.rotary_emb.inv_freq, exactly=True)
    module = classifier(forward=lambda self, batch, stage: classify(self, (batch[0] + self.shift, batch[1]), stage))
    module.net.insert(1, nn.BatchNorm1d(6))
    module.register_buffer("shift", torch.ones(4))
    assert fit(module, precision="bf16-true").global_step == 8


# Settings and hooks that would be ignored


def test_settings_beside_optim_are_refused():
    class Own(fulmen.Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    for module in (classifier(lr=0.1), classifier(optimizer="SGD"), Own(forward=classify, net=mlp(), optim=sgd())):
        with pytest.raises(ValueError, match="optim"):
            fit(module)
    for module in (classifier(lr=0.1, optim="AdamW"), Own(forward=classify, net=mlp())):
        assert fit(module).global_step == 8


@pytest.mark.parametrize("is_used", [True, False])
def test_a_layer_that_joins_late_is_refused_if_it_would_have_to_train(is_used):
    class Late(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                module.net.add_module("2", nn.Linear(6, 3)) if is_used else module.add_module("copy", mlp())

    if is_used:
        with pytest.raises(ValueError, match=r"net\.2\.weight has joined"):
            fit(classifier(), callbacks=[Late()])
    else:
        assert fit(classifier(), callbacks=[Late()]).global_step == 8


def test_a_plain_callback_hears_of_updates():
    class Skipper(lightning.Callback):
        def on_before_update(self, context, update):
            update.skip("no")

    fit(module := classifier(), callbacks=[Skipper()])
    assert_same(module.net, mlp(), exactly=True)


# What forward leaves in the module


class Centred(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("best", torch.zeros(()))
        self.calls, self.validated, self.noise = 0, 0, torch.Generator().manual_seed(0)

    def training_step(self, batch):
        self.calls += 1
        self.centre.lerp_(batch[0].mean(0) + torch.randn(4, generator=self.noise), 0.5)
        return F.cross_entropy(self.net(batch[0] - self.centre), batch[1]) * (1 + 1 / self.calls)

    def validation_step(self, batch):
        self.validated += not self.trainer.sanity_checking
        self.log("val_loss", self.training_step(batch))

    def on_validation_epoch_end(self):
        self.best += not self.trainer.sanity_checking


def test_validation_leaves_no_trace_in_what_training_uses(said):
    modules = [Centred() for _ in range(4)]
    for module, run_dir, val, steps in zip(modules, "abcc", (None, *[loader(DATA)] * 3), (-1, -1, 6, -1), strict=True):
        options = FLAGS | {"num_sanity_val_steps": 2, "max_epochs": 3, "max_steps": steps}
        fulmen.fit(module, loader(DATA), val, run_dir=run_dir, **options)
    for module in (modules[1], modules[3]):
        assert_same(module.net, modules[0].net, exactly=True)
    assert (modules[1].calls, modules[1].validated, modules[1].best) == (12, 12, 3) and said["WARNING"] == []


@pytest.mark.parametrize("change", ["sum", "rows", "teacher", "steps", "latest", "clamp"])
def test_passes_refuse_only_what_gathers_from_their_samples(change, said):
    def forward(self, batch, stage):
        with torch.no_grad():
            {
                "sum": lambda: self.value.add_(batch[0].sum()),
                "rows": lambda: self.value.add_(len(batch[0])),
                "teacher": lambda: self.net[0].bias.mul_(0.9),
                "steps": lambda: self.value.add_(1),
                "latest": lambda: self.value.copy_(batch[0].sum()),
                "clamp": lambda: self.net[0].bias.clamp_(-0.1, 0.1),
            }[change]()
        return classify(self, batch, stage)

    module = classifier(forward=forward)
    module.register_buffer("value", torch.zeros(()))
    data = fulmen.DataModule(TensorDataset(X, Y), batch_size=4, global_batch_size=8)
    if change in ("sum", "rows", "teacher"):
        with pytest.raises(ValueError, match="global_batch_size: forward changes"):
            fit(module, data)
    else:
        assert fit(module, data).global_step == 4 and said["WARNING"] == []
        assert change != "steps" or module.value == 4


@pytest.mark.parametrize("home", ["buffer", "closure", "copy"])
def test_a_global_loss_gets_a_queue_once(home):
    queue = X[:4, :3] if home == "buffer" else X[:5, :3]

    def function(features, queue):
        return (features @ queue.T).logsumexp(1).square().mean()

    def forward(self, batch, stage):
        given = {"buffer": self.queue, "closure": queue, "copy": self.queue.clone()}[home]
        return {"loss": fulmen.GlobalLoss(function, self.net(batch[0]), given)}

    module = classifier(forward=forward, optim=sgd(), micro_batch_size=4)
    module.register_buffer("queue", queue.clone())
    fit(module, loader([(X, Y)]), max_epochs=1)
    optimizer = torch.optim.SGD((net := mlp()).parameters(), lr=0.1)
    function(net(X), queue).backward()
    optimizer.step()
    assert_same(module.net, net)


# Updates that are not finite


def with_nans(count, total):
    return loader(
        [
            (x * (torch.nan if (index * count) % total < count else 1), y)
            for index, (x, y) in enumerate(batches([4] * total))
        ]
    )


def test_a_run_that_skips_most_updates_is_an_error_and_a_few_get_one_warning(said):
    for _ in range(2):  # The second call must not find it finished.
        with pytest.raises(FloatingPointError, match="13 of 15 updates"):
            fulmen.fit(classifier(), with_nans(13, 15), run_dir="run", max_epochs=1, **FLAGS)
    said["WARNING"].clear()
    fit(module := classifier(), with_nans(25, 60), max_epochs=1)
    assert module.skipped_updates == 25 and len(said["WARNING"]) == 1


def test_the_epochs_metrics_are_without_a_skipped_batch():
    def forward(self, batch, stage):
        state = classify(self, batch, stage)
        self.log("own", state["loss"], on_step=False, on_epoch=True)
        return state | {"preds": batch[0][:, 0], "target": batch[0][:, 1]}

    data = with_nans(2, 6)
    used = fit(classifier(forward=forward, metrics={"fit": {"error": MeanSquaredError()}}), data, max_epochs=1)
    rows = torch.cat([x for x, _ in data if x.isfinite().all()])
    assert_same(used.callback_metrics["train_error"].float(), F.mse_loss(rows[:, 0], rows[:, 1]))
    assert_same(used.callback_metrics["own"].float(), used.callback_metrics["train_loss"].float())


def test_two_phases_that_log_one_name_keep_both():
    def phase(value):
        return lambda self, batch, stage: {
            "loss": self.a(X).sum() + self.b(X).sum(),
            "log": {"x": value, str(value): 0},
        }

    optim = {name: sgd(1e-3, modules=name) for name in "ab"}
    module = fulmen.Module(forward={"a": phase(1.0), "b": phase(3.0)}, a=mlp(), b=mlp(), optim=optim)
    found = fit(module, loader(DATA), loader(DATA)).callback_metrics
    assert [found[f"{stage}_x_{name}"] for stage in ("train", "val") for name in "ab"] == [1, 3, 1, 3]
    assert "train_1.0" in found and "val_x" not in found


# Ranks


def recurrent(is_persistent, options):
    def forward(self, batch, stage):
        self.state.add_(rank() + 1)
        return classify(self, batch, stage)

    module = classifier(forward=forward)
    module.register_buffer("state", torch.zeros(1), persistent=is_persistent)
    try:
        fit(module, **flags_for("ddp") | {"strategy": DDPStrategy(process_group_backend="gloo", **options)})
    except ValueError as error:
        return str(error)
    return module.state.item()


def test_a_state_in_a_buffer_is_each_ranks_own_or_refused():
    assert all("broadcast_buffers=False" in text for text in on_kept_ranks(recurrent, True, {}))
    assert (
        on_kept_ranks(recurrent, False, {}) == on_kept_ranks(recurrent, True, {"broadcast_buffers": False}) == [8, 16]
    )
    assert on_kept_ranks(recurrent, True, {"broadcast_buffers": True}) == [8, 8]


def logging_other_names(sync_dist):
    class Logs(Plain):
        def validation_step(self, batch):
            for name in ("a", "b") if rank() else ("b", "c"):
                self.log(name, batch.float().mean() + 100 * (name == "b"), sync_dist=sync_dist)

    data = torch.arange(11)
    sampler = BatchSampler(DistributedSampler(data, 2, rank(), shuffle=False), 4, drop_last=False)
    sampler.__class__ = type("Own", (BatchSampler,), {})
    options = FLAGS | flags_for("ddp") | {"max_epochs": 1, "run_dir": str(sync_dist)}
    return fulmen.fit(Logs(), loader(DATA), DataLoader(data, batch_sampler=sampler), **options).metrics


@pytest.mark.parametrize("sync_dist", [False, True])
def test_validation_logs_the_mean_over_all_samples_by_name(sync_dist):
    assert on_kept_ranks(logging_other_names, sync_dist) == [pytest.approx({"a": 5, "b": 105, "c": 5})] * 2


def straying(how):
    def forward(self, batch, stage):
        if rank() and self.global_step == 2 and how == "log":
            self.log("x", 1.0, sync_dist=True)
        if rank() and self.global_step == 2 and how == "gather":
            self.trainer.strategy.all_gather(batch[0])
        return classify(self, batch, stage)

    class Saves(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.is_global_zero and how == "save":
                trainer.save_checkpoint("model.ckpt")

    with pytest.raises(RuntimeError) as raised:
        fit(classifier(forward=forward), callbacks=[Saves()], **flags_for("ddp"))
    return str(raised.value)


@pytest.mark.parametrize(
    ("how", "words"), [("log", "rank 1 logs 'x'"), ("gather", "rank 1 calls all_gather"), ("save", "rank 0 saves")]
)
def test_a_collective_on_one_rank_is_an_error_on_all(how, words):
    assert all(words in text for text in on_kept_ranks(straying, how))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x, goes_right):
        return self.right(x) if goes_right else self.left(x)


def branching(where, step):
    def forward(self, batch, stage):
        goes_right = self.global_step % 2 if step is None else rank() and self.global_step == step
        logits = self.net(batch[0], goes_right) if where == "inside" else (self.b if goes_right else self.a)(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1])}

    try:
        module = classifier(forward=forward, net=Branches(), a=mlp(), b=mlp())
        return fit(module, loader(DATA * 8), max_epochs=1, **flags_for("fsdp")).global_step
    except (ValueError, RuntimeError) as error:
        return str(error)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("where", ["inside", "between"])
def test_sharded_ranks_must_take_the_same_branch(where):
    for step in (0, 27):
        assert all("different paths" in text and "rank 1" in text for text in on_ranks(branching, where, step))
    assert on_kept_ranks(branching, where, None) == [32, 32]


def uneven_streams():
    module = classifier(optim=sgd(0.0), metrics={"validate": {"mean": (MeanMetric(), "target")}})
    return fit(
        module, loader(DATA), loader(Stream(DATA[1:] if rank() else DATA[:1])), **flags_for("fsdp")
    ).callback_metrics


def test_sharded_validation_takes_streams_of_unequal_length():
    x, y = map(torch.cat, zip(*DATA, strict=True))
    for found in on_kept_ranks(uneven_streams):
        assert found["val_loss"] == pytest.approx(F.cross_entropy(mlp()(x), y).item())
        assert found["val_mean"] == pytest.approx(y.float().mean().item())

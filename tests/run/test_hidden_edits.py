"""Edits that a checkpoint would cover up, hooks that a rehearsal lacks, and traces of a folder that was only tried."""

import types
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, random_split

import fulmen
from tests.helpers import assert_same, batches
from tests.run.experiment import Stop
from tests.run.stops import FLAGS
from tests.run.sweeps import contents

((X, Y),) = batches([32])
ROWS = TensorDataset(X, Y)


class Model(lightning.LightningModule):
    """`edits` names what differs from the first version of the script."""

    def __init__(self, *edits):
        super().__init__()
        torch.seed() if "unseeded" in edits else torch.manual_seed(0)
        self.has = lambda edit: edit in edits
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, 20.0 if "class weights" in edits else 2.0]))
        self.temperature = nn.Parameter(torch.tensor(0.07 if "scalar" in edits else 0.05).log().neg())
        self.register_buffer("noise", torch.randn(4))
        self.decayed = 2.0 if "first value" in edits else 1.0
        self.started_at = 2.0 if "unread number" in edits else 1.0
        if "spread" in edits:
            self.net[0].weight.data.normal_(0, 4)

    def on_fit_start(self):
        self.factor = 2.0 if self.has("set by a hook") or self.has("loss") else 1.0

    def on_train_epoch_end(self):
        self.decayed, self.started_at = self.decayed * 0.9, self.started_at + 1

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0] + self.noise) * self.temperature * self.decayed
        return self.criterion(logits, batch[1]) * self.factor

    def configure_optimizers(self):
        optimizer = torch.optim.SGD((self.net if self.has("parameters") else self).parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1 if self.has("gamma") else 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step" if self.has("interval") else "epoch"}]

    def train_dataloader(self):
        weights = [5.0 if self.has("sampler") else 1.0] + [1.0] * 31
        order = {"sampler": WeightedRandomSampler(weights, 32)} if self.has("weighted") else {}
        return DataLoader(ROWS, 16 if self.has("batch size") else 8, **order or {"shuffle": self.has("shuffle")})


def fit(module, *data, stop=None, callbacks=(), **options):
    options = {"run_dir": "run", "max_epochs": 3, "callbacks": [*callbacks, Stop(stop, 6)], **FLAGS, **options}
    try:
        return fulmen.fit(module, *data, **options)
    except (InterruptedError, SystemExit):
        return None


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("state", ["finished", "killed"])
@pytest.mark.parametrize(
    ("setting", "edits"),
    [
        (
            "seeded",
            {
                "class weights": "criterion.weight",
                "scalar": "temperature",
                "spread": "net.0.weight",
                "first value": "decayed began as 1 and now begins as 2",
                "set by a hook": "factor began as 1",
                "parameters": "the number of tensors in the optimizer",
                "interval": "interval in the schedule was epoch",
                "batch size": "batch_size in the training loader was 8",
                "shuffle": "shuffle in the training loader",
            },
        ),
        ("unseeded", {"class weights": "criterion.weight", "spread": "net.0.weight"}),
        ("weighted", {"sampler": "weights in the training loader"}),
    ],
)
def test_an_edit_that_the_checkpoint_would_cover_is_refused(setting, edits, state):
    fit(Model(setting), stop=state)
    for edit, words in edits.items():
        with pytest.raises(ValueError, match=words):
            fit(Model(setting, edit))
    with pytest.raises(ValueError, match="GradientAccumulationScheduler"):
        fit(Model(setting), callbacks=[GradientAccumulationScheduler({0: 2})])
    with pytest.raises(ValueError, match="gamma"):
        fit(Model(setting, "gamma"), max_epochs=4)
    assert fit(Model(setting, "unread number")).stop_reason == "max_epochs"


def with_outside_state(kind):
    """Returns a module whose step reads something that a hook sets and no checkpoint holds, and its callback."""
    settings = types.SimpleNamespace(factor=0.0)

    class Setter(lightning.Callback):
        factor = 0.0

        def on_train_start(self, trainer, module):
            if kind == "gradient hook":
                module.net[0].weight.register_hook(lambda gradient: gradient * 9)

        def on_train_epoch_start(self, trainer, module):
            self.factor = trainer.current_epoch + 1.0

        def on_train_batch_start(self, trainer, *_):
            settings.factor = 1 + trainer.global_step / 9

    class Reader(Model):
        def training_step(self, batch, batch_idx):
            factors = {"callback": setter.factor, "closure": settings.factor}
            return super().training_step(batch, batch_idx) * factors.get(kind, 1.0)

    setter = Setter()
    return Reader(), setter


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["callback", "closure", "gradient hook"])
def test_what_a_start_hook_sets_outside_the_module_is_no_edit(kind):
    modules = []
    for run_dir, stop in (("whole", None), ("whole", None), ("run", "signalled"), ("run", None)):
        module, setter = with_outside_state(kind)
        fit(module, callbacks=[setter], run_dir=run_dir, stop=stop)
        modules.append(module)
    assert_same(modules[3], modules[0], exactly=True)


def test_a_step_may_read_a_limit_that_is_raised_after_a_kill():
    class Reader(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) / self.trainer.estimated_stepping_batches

    fit(Reader(), stop="killed")
    assert fit(Reader(), max_epochs=4).trainer.global_step == 16


def leaving_traces(power):
    """Returns a module, its data and a callback, none of which would do the same a second time."""

    class Data(lightning.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(1)

        def setup(self, stage):
            self.rows = random_split(random_split(ROWS, [30, 2])[0], [28, 2], self.generator)[0]

        def train_dataloader(self):
            return DataLoader(self.rows, 7)

    class Warmup(lightning.Callback):
        calls = 0

        def on_train_start(self, trainer, module):
            module.net[0].register_forward_hook(lambda layer, inputs, output: output * 1.5)

        def on_train_batch_start(self, trainer, *_):
            self.calls += 1
            trainer.optimizers[0].param_groups[0]["lr"] = 0.001 * self.calls

    class Wrapping(Model):
        def setup(self, stage):
            self.net[2].weight.data.mul_(2)
            self.net = nn.Sequential(*self.net, nn.Linear(3, 3))

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) ** power

    return Wrapping(), Data(), Warmup()


@pytest.mark.parametrize("on_change", ["new", "overwrite"])
def test_a_folder_that_was_only_tried_leaves_no_trace(on_change):
    modules = []
    for power, options in ((1, {"stop": "killed"}), (2, {"on_change": on_change}), (2, {"run_dir": "alone"})):
        module, data, callback = leaving_traces(power)
        fit(module, data, callbacks=[callback], **options)
        modules.append(module)
    assert_same(modules[1], modules[2], exactly=True)


@pytest.mark.parametrize("state", ["finished", "killed"])
def test_a_sibling_never_trains_on_what_is_left_of_an_iterator(state):
    class Squared(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) ** 2

    def run(module, **options):
        fit(module, (batch for _ in range(9) for batch in batches([4] * 5)), max_steps=8, save_every=4, **options)
        return module

    run(Model(), stop=state)
    if state == "killed":
        with pytest.raises(ValueError, match="is an iterator"):
            run(Squared(), on_change="new")
    else:
        assert_same(run(Squared(), on_change="new"), run(Squared(), run_dir="alone"), exactly=True)


def test_objects_that_are_changed_between_two_calls_make_another_run():
    class Stream(IterableDataset):
        scale = 1

        def __iter__(self):
            return ((x * self.scale, y) for x, y in ROWS)

    stream, module, folders = Stream(), Model(), []
    for stream.scale in (1, 5, 1):
        folders.append(fit(Model(), DataLoader(stream, 8), on_change="new").run_dir.name)
    for seed in (1, 2):
        torch.manual_seed(seed)
        module.net[0].reset_parameters()
        folders.append(fit(module, run_dir="again", on_change="new").run_dir.name)
    assert folders == ["run", "run-2", "run", "again", "again-2"]


def test_a_path_with_a_space_may_move():
    for folder in ("/here", "/there"):
        result = fit(Model(), DataLoader([(x, y, f"{folder}/image {y}.png") for x, y in ROWS], 8))
    assert result.stop_reason == "max_epochs"


def test_overwrite_deletes_only_the_folders_own_mirror():
    fit(Model(), run_dir="precious", mirror="theirs")
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    fit(Model())
    before = [contents(Path(name)) for name in ("theirs", "mine", "run")]
    for mirror, words in (("theirs", "two different runs"), ("mine", "no mirror of a run")):
        with pytest.raises(ValueError, match=words):
            fit(Model("gamma"), mirror=mirror, on_change="overwrite", config={"a": 1})
    assert [contents(Path(name)) for name in ("theirs", "mine", "run")] == before


def test_histories_that_an_edit_to_the_code_has_parted_are_refused():
    class Doubled(Model):
        def training_step(self, batch, batch_idx):
            return 2 * F.relu(super().training_step(batch, batch_idx))

    fit(Model(), mirror="mirror", max_epochs=1)
    fit(Doubled(), run_dir="other", mirror="mirror", on_change="warn")
    fit(Model(), max_epochs=2)
    with pytest.raises(ValueError, match="began as one run"):
        fit(Model(), mirror="mirror", max_epochs=4)

import json
import os
import shutil
import signal
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import fulmen
from fulmen._support import files
from tests.helpers import assert_same, batches, classifier, mlp, sgd, slow
from tests.processes import flags_for, on_ranks, whole_weights
from tests.run.stops import FLAGS, Augmented, noisy_module
from tests.run.test_fit import scripted
from tests.run.test_resume import Seen
from tests.run.test_signals import exit_codes

SAME = {"input_state_folder": "state", "output_state_folder": "state"}


def updater(module=None, **options):
    defaults = {"max_epochs": 2, "batch_size": 4, "memory_size": 6, "seed": 0, "logger": False, **FLAGS}
    return fulmen.ModelUpdater(module or noisy_module(), **defaults | options)


def task(number, size=12):
    return Augmented(size, number), Augmented(5, 10 + number)


def first(module=None, folder="state"):
    return updater(module, output_state_folder=folder).update(*task(0))


@pytest.fixture(scope="module")
def first_state(tmp_path_factory):
    first(folder=(folder := tmp_path_factory.mktemp("first") / "state"))
    return folder


@pytest.fixture
def committed(first_state):
    """The folder "state", as `first()` leaves it."""
    shutil.copytree(first_state, "state")


def contents(folder="state"):
    pointer = Path(folder, "current.json").read_bytes()
    return pointer, {path.name: path.read_bytes() for path in Path(folder, json.loads(pointer)["update"]).iterdir()}


def test_without_memory_it_is_plain_fine_tuning_with_new_optimizers():
    tuned, expected = updater(memory_size=0), noisy_module()
    for number in range(2):
        tuned.update(*task(number))
        fulmen.fit(
            expected, fulmen.DataModule(*task(number), batch_size=4), run_dir=f"{number}", max_epochs=2, seed=0, **FLAGS
        )
    assert_same(tuned.module, expected, exactly=True)


def test_new_processes_give_what_one_object_gives():
    in_memory = updater()
    for number in range(3):
        in_memory.update(*task(number))
        folders = {"input_state_folder": "ab"[number % 2] if number else None, "output_state_folder": "ba"[number % 2]}
        (on_disk := updater(**folders)).update(*task(number))
    assert_same(
        [on_disk.module.state_dict(), load_file("b/model.safetensors")],
        [in_memory.module.state_dict()] * 2,
        exactly=True,
    )
    for ours, theirs in zip(in_memory.history, updater(input_state_folder="b").history, strict=True):
        assert {key for key in ours if ours[key] != theirs[key]} <= {"seconds", "finished_at"}
    assert sorted(path.name for path in Path("b").iterdir()) == [
        "current.json",
        "model.safetensors",
        "update-0000",
        "update-0002",
    ]


def numbered(start, stop):
    return TensorDataset(torch.arange(float(start), stop).repeat(4, 1).T, torch.zeros(stop - start).long())


@pytest.mark.parametrize(("past", "fraction", "replayed"), [(60, None, 15), slow(900, None, 18), (60, 0.25, 5)])
def test_an_epoch_costs_what_the_new_data_would_and_every_batch_has_its_share(past, fraction, replayed):
    seen = Seen()
    replaying = updater(
        classifier(), batch_size=20, memory_size=10, memory_fraction=fraction, max_epochs=4, callbacks=[seen]
    )
    replaying.update(numbered(-past, 0))
    seen.samples.clear()
    replaying.update(numbered(0, 20))
    assert (torch.tensor(seen.samples).view(4, 20) < 0).sum(1).tolist() == [replayed] * 4
    new = [sample for sample in seen.samples if sample >= 0][:20]
    assert len(set(new)) == len(new) and len({sample for sample in seen.samples if sample < 0}) == 10


def test_each_kind_of_data_has_its_transforms_and_memory_stays_untransformed():
    def forward(self, batch, stage):
        seen.update(
            (stage, *sample) for sample in zip(batch[0].tolist(), batch[1].tolist(), [batch[2]] * 9, strict=False)
        )
        return {"loss": self.net(torch.ones(4)).sum()}

    seen, options = set(), {}
    for shift, kind in enumerate(("train", "test", "memory"), start=1):
        options |= {
            f"{kind}_transform": lambda x, s=shift: x + 10 * s,
            f"{kind}_target_transform": lambda y, s=shift: y - s,
        }
    for kind in ("train", "test"):
        options[f"{kind}_collate_fn"] = lambda samples, kind=kind: (*default_collate(samples), kind)
    transforming = updater(classifier(forward=forward), **options)
    transforming.update([(1, 0)], [(2, 0)])
    transforming.update([(3, 0)])
    assert seen == {
        ("fit", 11, -1, "train"),
        ("validate", 22, -2, "test"),
        ("fit", 13, -1, "train"),
        ("fit", 31, -3, "train"),
    }


def test_the_best_weights_are_kept_and_tuners_hear_of_each_epoch():
    reports = []
    options = {"monitor": "val_loss", "patience": 2, "callbacks": [fulmen.callbacks.ReportMetrics(reports.append)]}
    stopped = updater(classifier(forward=scripted, optim=sgd()), max_epochs=8, **options).update(*task(0))
    assert [report["val_loss"] for report in reports] == [3, 1, 2, 2.5]
    assert_same(stopped, updater(classifier(optim=sgd())).update(*task(0)), exactly=True)


def test_the_table_has_every_kept_task_with_average_and_forgetting(said):
    def forward(self, batch, stage):
        if self.validated_task_id is None:
            return {"loss": self.net(batch[0]).sum()}
        sizes.append(len(batch[0]))
        return {"loss": torch.tensor(losses[self.task_id][self.validated_task_id])}

    odd = "../a|b\n*c*"
    losses, sizes = (
        {0: {0: 2.0}, odd: {0: 1.0, odd: 4.0}, 2: {0: 5.0, odd: 6.0, 2: 1.0}, 3: {odd: 0.0, 2: 0.0, 3: 0.0}},
        [],
    )
    reporting = updater(classifier(forward=forward), output_state_folder="state", max_val_samples=3, max_val_tasks=3)
    for number, name in enumerate((None, odd, None, None)):
        reporting.update(*task(number), task_id=name)
    third = reporting.history[2]
    assert (third["average"], third["forgetting"]) == ({"val_loss": 4}, {"val_loss": 3})
    assert list(reporting.history[3]["tasks"]) == [odd, "2", "3"] and set(sizes) == {3}
    assert [
        line.count("|") - line.count(r"\|") for line in Path("state/update-0002/report.md").read_text().splitlines()[2:]
    ] == [3] * 7
    assert "(forgetting)" in said["INFO"][-1] and said["WARNING"] == []


class Growing(fulmen.Module):
    def __init__(self):
        super().__init__(net=mlp(), heads=nn.ModuleDict())
        self.events = []

    def forward(self, batch, stage):
        return {
            "loss": F.cross_entropy(self.heads[self.validated_task_id or self.task_id](self.net(batch[0])), batch[1])
        }

    def on_history_load(self, history):
        self.events.append("history")
        self.heads = nn.ModuleDict({update["task_id"]: nn.Linear(3, update["notes"]["width"]) for update in history})

    def on_update_start(self):
        self.events.append("start")
        self.heads[self.task_id] = nn.Linear(3, 3 + len(self.heads))

    def on_update_end(self):
        self.events.append("end")
        return {"width": self.heads[self.task_id].out_features}


def test_heads_grow_in_memory_and_across_processes():
    in_memory = updater(Growing())
    for number, name in enumerate("abc"):
        in_memory.update(*task(number), name)
        last = updater(Growing(), **SAME if number else {"output_state_folder": "state"}).update(*task(number), name)
    assert (in_memory.module.events, last.events) == (["start", "end"] * 3, ["history", "start", "end"])
    assert_same(last, in_memory.module, exactly=True)


class Die(lightning.Callback):
    def __init__(self, kill):
        self.kill = kill

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5:
            trainer.strategy.checkpoint_io.wait()  # Small checkpoints reach the disk a moment after their step.
            os.kill(os.getpid(), signal.SIGKILL) if self.kill else 1 / 0


def second(moment=None):
    def die_first(target, text):
        if target.name == "current.json":
            os.kill(os.getpid(), signal.SIGKILL)
        write_text(target, text)

    write_text = files.write_text
    if moment == "before the pointer":
        files.write_text = die_first
    if moment == "after the pointer":
        fulmen.continual.state.tidy = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    seen = Seen()
    updater(**SAME, save_every=1, callbacks=[seen, *[Die(kill=True)] * (moment == "training")]).update(*task(1))
    return len(seen.samples) // 4


@pytest.mark.parametrize(
    ("moment", "most_steps"), [("training", 2), slow("before the pointer", 0), slow("after the pointer", 0)]
)
def test_after_sigkill_the_state_is_whole_and_the_same_call_resumes(moment, most_steps, committed):
    before = contents(shutil.copytree("state", "whole"))
    assert exit_codes(second, moment) == [-9]
    assert (contents() == before) == (moment != "after the pointer")
    assert second() <= most_steps
    updater(input_state_folder="whole", output_state_folder="whole").update(*task(1))
    for name in ("model.safetensors", "update-0001/memory.safetensors"):
        assert Path("state", name).read_bytes() == Path("whole", name).read_bytes()
    assert len(updater(**SAME).history) == 2 and not list(Path("state").glob("unfinished*"))


def test_an_unfinished_update_on_other_data_is_not_taken_for_this_one():
    weights = whole_weights(first())
    failing = updater(**SAME, save_every=1, callbacks=[Die(kill=False)])
    with pytest.raises(ZeroDivisionError):
        failing.update(*task(1))
    assert_same(failing.module, weights, exactly=True)
    changed = task(1)
    changed[0].x[7, 2] += 1
    expected = updater(input_state_folder="state").update(*changed)
    assert_same(updater(**SAME).update(*changed), expected, exactly=True)


def test_a_retry_does_not_train_twice():
    weights, seen = whole_weights(first()), Seen()
    before = contents()
    for folders in (SAME, {"output_state_folder": "state"}, {**SAME, "output_state_folder": "copy"}):
        assert_same(updater(**folders, callbacks=[seen]).update(*task(0)), weights, exactly=True)
    assert (seen.samples, contents(), contents("copy")[0]) == ([], before, before[0])
    updater(**SAME, callbacks=[seen]).update(*task(0), task_id="again")
    assert seen.samples


def test_fine_tuning_in_between_keeps_the_memory(committed):
    updater(**SAME, memory_size=0).update(*task(1))
    assert contents()[1]["memory.safetensors"] == Path("state/update-0000/memory.safetensors").read_bytes()


def two_updates(strategy=None, **folders):
    flags = {**flags_for(strategy), "batch_size": 2} if strategy else {}
    updating = updater(classifier(optim=sgd()), gradient_clip_val=0.5, **flags, **folders)
    for number in range(2):
        updating.update(*task(number))
    return whole_weights(updating.module), updating.history[-1]["tasks"]


def in_a_folder(strategy):
    return two_updates(strategy, output_state_folder="state")


@pytest.mark.parametrize(
    ("function", "strategy"), [slow(two_updates, "ddp"), (in_a_folder, "ddp"), slow(in_a_folder, "fsdp")]
)
def test_two_ranks_give_the_same_update(function, strategy):
    expected = two_updates()
    for found in on_ranks(function, strategy):
        assert_same(found, expected, atol=1e-5, rtol=0)


def flip_a_bit():
    path = Path("state/update-0000/memory.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"?")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: shutil.rmtree("state"), "holds no whole updater state"),
        (lambda: Path("state/current.json").write_text("{"), "holds no whole updater state"),
        (lambda: Path("state/current.json").unlink(), "holds no whole updater state"),
        (flip_a_bit, "memory.safetensors has changed"),
        (lambda: Path("state/current.json").write_text('{"format": 2}'), "has format 2"),
        (
            lambda: (shutil.rmtree("state"), first(classifier())),
            "another architecture: net.0.bias is .6. there and .4. here",
        ),
    ],
)
def test_a_bad_input_folder_is_never_a_fresh_start(harm, message, committed):
    harm()
    with pytest.raises(ValueError, match=message):
        updater(**SAME).update(*task(1))


@pytest.mark.parametrize(
    ("options", "datasets", "message"),
    [
        (SAME, ([],), "train_dataset: the dataset is empty"),
        (SAME | {"monitor": "train_loss", "patience": 1}, task(1)[:1], "patience: needs validation data"),
        (SAME, ([(object(), 0)],), r"sample\[0\] is a object, which cannot be stored"),
        (SAME | {"memory": "class_balanced"}, (TensorDataset(*batches([4])[0][::-1]),), "Pass label_of="),
        (SAME | {"memory_sise": 4}, task(1), "Did you mean 'memory_size'"),
        (SAME | {"memory_fraction": 1}, task(1), "must be below 1"),
        (SAME | {"fast_dev_run": True}, task(1), "would be committed"),
        (SAME | {"memory_transform": 3}, task(1), "expected a function"),
        ({"output_state_folder": "state"}, task(1), "they would be lost"),
    ],
)
def test_bad_calls_change_nothing(options, datasets, message, committed):
    before = sorted(Path("state").rglob("*")), contents()
    with pytest.raises(ValueError, match=message):
        updater(**options).update(*datasets)
    assert (sorted(Path("state").rglob("*")), contents()) == before


def test_a_second_writer_is_refused(committed):
    with files.FolderLock(Path("state")), pytest.raises(RuntimeError, match="in use by another run"):
        updater(**SAME).update(*task(1))


def test_bad_data_is_neither_committed_nor_remembered():
    first(classifier())
    before, bad = contents(), task(1, size=40)
    bad[0].x[:30] = torch.nan
    with pytest.raises(FloatingPointError, match="were not finite"):
        updater(classifier(), **SAME, memory_size=0).update(*bad)
    assert contents() == before and not list(Path("state").glob("unfinished*"))
    bad[0].x[2:] = bad[1].x[0] = 1
    bad[1].x[1] = torch.nan
    (kept := updater(classifier(), **SAME, memory_size=99)).update(*bad)
    assert kept.history[-1]["memory_size"] == 6 + 38
    assert kept.history[-1]["average"] == kept.history[-1]["tasks"]["0"]


@pytest.mark.parametrize(
    ("change", "resumes"), [({}, True), ({"train_transform": abs}, False), slow({"max_epochs": 3}, False)]
)
def test_only_the_same_settings_resume(change, resumes, said, committed):
    with pytest.raises(ZeroDivisionError):
        updater(**SAME, callbacks=[Die(kill=False)]).update(*task(1))
    updater(**SAME, **change).update(*task(1))
    heard = " ".join(said["INFO"])
    assert ("Resuming an unfinished update" in heard and "is overwritten" not in heard) == resumes


def test_an_interrupted_update_takes_back_what_it_grew():
    class Interrupt(lightning.Callback):
        def on_train_start(self, *_):
            raise SystemExit

    module = Growing()
    with pytest.raises(SystemExit):
        updater(module, callbacks=[Interrupt()]).update(*task(0), "a")
    assert len(module.heads) == 0


def test_task_ids_of_any_integer_type_and_defaults_that_do_not_collide():
    counting = updater(max_epochs=1)
    for number, name in enumerate((torch.tensor(1), None, None)):
        counting.update(*task(number), task_id=name)
    assert [update["task_id"] for update in counting.history] == [1, 2, 3]


def test_what_a_state_cannot_carry_is_refused():
    class Counting(nn.Identity):
        def get_extra_state(self):
            return {"count": 5}

    with pytest.raises(ValueError, match=r"would lose counting\._extra_state"):
        first(classifier(counting=Counting()))
    first(classifier(twin=mlp(1)))
    with pytest.raises(ValueError, match="is tied to"):
        updater(classifier(net=(net := mlp()), twin=net), **SAME).update(*task(1))


def spawned():
    options = {"strategy": "ddp_spawn", "devices": 2, "batch_size": 2}
    return updater(classifier(optim=sgd()), output_state_folder="state", **options).update(task(0)[0]).state_dict()


@pytest.mark.slow
def test_under_ddp_spawn():
    assert_same(on_ranks(spawned, ranks=1)[0], updater(classifier(optim=sgd())).update(task(0)[0]))


def week(number):
    return torch.utils.data.TensorDataset(*batches([8], number)[0])


def test_a_loop_of_updates_that_is_run_again_passes_over_the_committed_ones():
    def loop(folder, weeks):
        for number in range(weeks):
            folders = {"input_state_folder": folder if number else None, "output_state_folder": folder}
            updater = fulmen.ModelUpdater(classifier(), memory_size=4, max_epochs=1, seed=0, **folders, **FLAGS)
            module = updater.update(week(number), task_id=f"week {number}")
        return module, [update["task_id"] for update in updater.history]

    loop("again", 3)
    (again, tasks), (once, _) = loop("again", 4), loop("once", 4)
    assert_same(again, once, exactly=True)
    assert tasks == [f"week {number}" for number in range(4)]


def test_an_update_that_diverged_is_not_committed():
    def forward(self, batch, stage):
        return {"loss": self.net(batch[0]).square().mean()}

    module = classifier(forward=forward, net=torch.nn.Linear(4, 1), optim=sgd(30))
    with pytest.raises(FloatingPointError, match="The loss grew from"):
        fulmen.ModelUpdater(module, max_epochs=6, output_state_folder="state", **FLAGS).update(week(0))
    assert not Path("state/current.json").exists()


def test_a_model_that_caches_tensors_in_validation():
    def forward(self, batch, stage):
        scale = self.cache.setdefault(len(batch[0]), torch.ones(len(batch[0]), 1))
        return {"loss": (self.net(batch[0]) * scale).square().mean()}

    module = classifier(forward=forward, cache={})
    updater = fulmen.ModelUpdater(module, max_epochs=1, batch_size=8, max_val_samples=3, **FLAGS)
    updater.update(week(0), week(1))
    updater.update(torch.utils.data.Subset(week(2), range(3)))
    assert len(updater.history) == 2


@pytest.mark.parametrize("edit", ["lr", "forward", "transform", "rename"])
def test_a_committed_update_is_returned_only_to_the_call_that_would_have_made_it(edit, said):
    def update(edit, **options):
        def forward(self, batch, stage):
            return {
                "loss": (2 if edit == "forward" else 1)
                * torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            }

        def shifted(x):
            return x + (2 if edit == "transform" else 1)

        module = classifier(forward=forward, optim=sgd(0.2 if edit == "lr" else 0.1))
        options |= {"train_transform": (lambda x: shifted(x)) if edit == "rename" else shifted, **FLAGS}
        updater = fulmen.ModelUpdater(module, output_state_folder="state", max_epochs=1, **options)
        return updater.update(list(zip(*batches([8])[0], strict=True)), task_id="first")

    first = update(None)
    if edit != "rename":
        with pytest.raises(ValueError, match=r"is committed already, and .*another task_id"):
            update(edit)
    assert_same(update(edit, **({} if edit == "rename" else {"on_change": "warn"})), first, exactly=True)
    assert len(said["WARNING"]) == (edit != "rename")


def test_data_that_no_seed_repeats_needs_a_new_task_id_so_that_no_retry_trains_twice(committed, said):
    class Jittered(Augmented):
        def __getitem__(self, index):
            inputs, *rest = super().__getitem__(index)
            return inputs + int.from_bytes(os.urandom(2)) / 2**16, *rest

    with pytest.raises(ValueError, match="new task_id"):
        updater(**SAME).update(Jittered(12, 1), task(1)[1])
    (tuned := updater(**SAME)).update(Jittered(12, 1), task(1)[1], task_id="second")
    assert [update["task_id"] for update in tuned.history] == [0, "second"]
    before = contents()
    with pytest.raises(ValueError, match="cannot be told from a retry"):
        updater(**SAME).update(Jittered(12, 1), task(1)[1], task_id="second")
    assert (contents(), said["WARNING"]) == (before, [])

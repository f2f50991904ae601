"""`on_change` and `validate_every`."""

import shutil
import tempfile
from pathlib import Path

import lightning
import pytest

import fulmen
from tests import processes
from tests.helpers import ROOT, assert_same
from tests.run.stops import FLAGS
from tests.run.sweeps import At, contents, crash, data, fit, last_weights, module, weights


def folder_for(lr, **options):
    return fit(given=module(lr), on_change="new", **options).run_dir.name


def test_each_recipe_gets_one_folder(said):
    assert [folder_for(lr) for lr in (0.1, 0.2, 0.3, 0.2, 0.1)] == ["a", "a-2", "a-3", "a-2", "a"]
    assert [folder_for(0.2, max_epochs=3), folder_for(0.1, seed=1), folder_for(0.1, max_epochs=1)] == [
        "a-2",
        "a-4",
        "a-5",
    ]
    assert_same(weights("runs/a-3"), weights(fit("alone", module(0.3)).run_dir), exactly=True)
    assert {path.name for path in Path("runs").iterdir()} == {"a", "a-2", "a-3", "a-4", "a-5"}
    assert list(Path("runs/a-3/tensorboard").iterdir()) and fulmen.Run("runs/a-3").history and not said["WARNING"]


def test_a_gap_is_filled_and_other_folders_are_passed_over():
    assert [folder_for(lr) for lr in (0.1, 0.2, 0.3)] == ["a", "a-2", "a-3"]
    shutil.rmtree("runs/a-2")
    Path("runs/a-4").write_text("notes")
    assert [folder_for(lr) for lr in (0.3, 0.4, 0.5)] == ["a-3", "a-2", "a-5"]


def test_a_call_that_failed_before_a_checkpoint_leaves_its_folder_free():
    with pytest.raises(InterruptedError):
        folder_for(0.1, callbacks=At(1, crash))
    assert folder_for(0.2) == "a"


def test_error_names_the_difference_and_changes_nothing():
    fit(on_change="error")
    before = contents(Path("runs"))
    with pytest.raises(ValueError, match=r"lr was 0\.1 and is now 0\.2"):
        fit(given=module(0.2), on_change="error", max_epochs=3)
    assert contents(Path("runs")) == before
    assert fit(given=module(0.2), on_change="error", max_epochs=3, resume_hparams="config").trainer.global_step == 15


def test_a_folder_of_format_1_is_compared_too():
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "runs/a")
    assert folder_for(0.2) == "a-2"


def test_create_trainer_takes_a_sibling_when_it_sees_the_module():
    for lr, name in ((0.1, "a"), (0.2, "a-2")):
        running = fulmen.create_trainer("runs/a", on_change="new", max_epochs=1, **FLAGS)
        running.fit(module(lr), data())
        assert (Path(running.default_root_dir).name, fulmen.Run(f"runs/{name}").status) == (name, "finished")


def test_the_trainer_and_its_loggers_point_at_the_sibling():
    folder_for(0.1)
    trainer, chosen = fit(given=module(0.2), on_change="new").trainer, Path("runs/a-2").resolve()
    assert (Path(trainer.default_root_dir), Path(trainer.log_dir)) == (chosen, chosen / "tensorboard")
    assert Path(trainer.checkpoint_callback.dirpath) == chosen / "checkpoints"
    own = fit(given=module(0.3), on_change="new", default_root_dir="mine").trainer
    assert Path(own.default_root_dir).name == "mine"


def at_once(barrier, lr):
    barrier.wait()
    return folder_for(lr)


def test_jobs_that_start_at_once_take_different_folders():
    barrier, rates = processes.CONTEXT.Barrier(3), (0.1, 0.2, 0.3)
    folders = [tempfile.mkdtemp(dir=".") for _ in rates]
    jobs = [
        processes.start(at_once, barrier, lr, ranks=1, folder=Path(f).resolve())
        for lr, f in zip(rates, folders, strict=True)
    ]
    assert [processes.wait(job, folder) for job, folder in zip(jobs, folders, strict=True)] == [[0]] * 3
    assert sorted(map(folder_for, rates)) == sorted(path.name for path in Path("runs").iterdir()) == ["a", "a-2", "a-3"]


def on_two(lr):
    return folder_for(lr, devices=2)


def test_all_ranks_take_the_same_sibling_and_other_devices_start_none():
    assert folder_for(0.1) == "a"
    assert [processes.on_ranks(on_two, lr) for lr in (0.2, 0.1)] == [["a-2"] * 2, ["a"] * 2]


class Validations(lightning.Callback):
    def __init__(self):
        self.steps = []

    def on_validation_end(self, trainer, module):
        self.steps.append(trainer.global_step)


@pytest.mark.parametrize(("accumulation", "expected"), [(1, [4, 8, 12, 15]), (2, [4, 8, 9])])
def test_validate_every_counts_steps_across_epochs(accumulation, expected):
    watcher, options = Validations(), {"max_epochs": 3, "accumulate_grad_batches": accumulation}
    result = fit(validate_every=4, callbacks=watcher, **options)
    assert watcher.steps == expected  # The last one scores the final weights.
    assert_same(last_weights(result), last_weights(fit("plain", **options)), exactly=True)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stop", [5, 6, *(pytest.param(stop, marks=pytest.mark.slow) for stop in (4, 10, 11))])
@pytest.mark.parametrize("every", [2, 5])
def test_validate_every_resumes_anywhere(every, stop):
    options = {"validate_every": every, "monitor": "val_loss", "max_epochs": 3, "save_every": 1}
    with pytest.raises(InterruptedError):
        fit(callbacks=At(stop, crash), **options)
    assert fit(**options).metrics == fit("whole", **options).metrics
    assert Path("runs/a/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()


def test_validate_every_refuses_what_it_cannot_honour():
    with pytest.raises(ValueError, match="val_check_interval also says"):
        fit(validate_every=2, val_check_interval=3)
    with pytest.raises(ValueError, match="no validation data"):
        fit(validate_every=2, limit_val_batches=0)
    assert not Path("runs/a").exists()


@pytest.mark.parametrize(
    "option", [{"on_change": "new"}, {"branch_from": "a"}, {"save_frozen": False}, {"mirror": "a"}]
)
def test_an_updater_refuses_the_options_of_runs(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}: a "):
        fulmen.ModelUpdater(module(), **option)


def test_a_run_without_its_checkpoints_keeps_its_folder():
    metrics = fit().metrics
    shutil.rmtree("runs/a/checkpoints")
    assert (folder_for(0.2), fulmen.Run("runs/a").metrics) == ("a-2", metrics)


def test_branches_differ_from_each_other_and_from_a_run_from_scratch():
    for name, lr in (("slow/seed0", 0.01), ("fast/seed0", 0.3)):
        fit(name, module(lr), max_epochs=1)
    with pytest.raises(ValueError, match="branch_from"):
        folder_for(0.1, branch_from="sloww")
    assert not list(Path("runs").iterdir())
    parents = (None, "slow/seed0", "fast/seed0", "slow/seed0")
    assert [folder_for(0.1, branch_from=parent) for parent in parents] == ["a", "a-2", "a-3", "a-2"]
    with pytest.raises(ValueError, match="this run_dir's own run"):
        fit(branch_from="runs/a")


def test_paths_and_only_the_limit_among_counts_of_epochs_are_left_out(said):
    def config(path, warm, epochs):
        return {"config": {"data": path, "warm": {"epochs": warm}, "epochs": epochs}, "max_epochs": epochs}

    given = [("./a", 1, 2), ("./a", 5, 2), ("./a", 1, 3), ("./b", 1, 3)]
    assert [folder_for(0.1, **config(*values)) for values in given] == ["a", "a-2", "a", "a"]
    assert said["WARNING"] == []

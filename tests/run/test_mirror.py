"""`mirror`, on a plain folder and on an S3 server of the tests' own."""

import itertools
import os
import shutil
import signal
import threading
import time
import uuid
from pathlib import Path
from unittest import mock

import fsspec
import lightning
import pytest
from fsspec.implementations.local import LocalFileSystem

import fulmen
from fulmen.browsing.command import main
from fulmen.run import mirror, mirror_claim
from fulmen.run.uploads import Uploader
from fulmen.run_folder import storage
from tests import processes
from tests.helpers import ROOT, assert_same, slow
from tests.run.stops import FLAGS
from tests.run.sweeps import At, contents, crash, data, fit, module, weights


@pytest.fixture(autouse=True)
def mounted(isolated):
    Path("store").mkdir()


@pytest.fixture(scope="session")
def server():
    from moto.server import ThreadedMotoServer

    running = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    running.start()
    yield f"http://127.0.0.1:{running.get_host_and_port()[1]}"
    running.stop()


@pytest.fixture
def bucket(server):
    os.environ.update(AWS_ENDPOINT_URL=server, AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="key")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", NO_PROXY="127.0.0.1")
    fsspec.get_filesystem_class("s3").clear_instance_cache()  # A cached client keeps the endpoint it began with.
    fsspec.filesystem("s3").mkdir(name := uuid.uuid4().hex)
    return name


@pytest.fixture(params=["folder", "s3"])
def url(request):
    return (
        f"s3://{request.getfixturevalue('bucket')}/runs/a" if request.param == "s3" else str(Path("store/a").resolve())
    )


class Store(LocalFileSystem):
    """A remote folder that calls `before` ahead of every change."""

    protocol, cachable, before = "flaky", False, staticmethod(lambda: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("flaky://"))

    def put_file(self, source, target, **_):
        Path(target).write_bytes(Path(source).read_bytes()[:9])
        Store.before()
        super().put_file(source, target)

    def mv(self, *args, **options):
        Store.before()
        super().mv(*args, **options)

    def rm_file(self, path):
        Store.before()
        super().rm_file(path)


@pytest.fixture
def flaky(monkeypatch):
    fsspec.register_implementation("flaky", Store, clobber=True)
    monkeypatch.setattr(mirror, "_POLL", 0.01)
    return f"flaky://{Path('store/a').resolve()}"


OPTIONS = {"max_epochs": 3, "monitor": "val_loss", "mode": "max", "save_every": 2}


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def wait_for(url, step):
    deadline = time.monotonic() + 60
    while not any(f"step={step}." in str(name) for name in mirrored(url)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def mirrored(url):
    try:
        return fulmen.Run(url).checkpoints
    except ValueError:
        return []


def until_killed(url, environment):
    os.environ.update(environment)
    fit(mirror=url, callbacks=At(9, lambda: (wait_for(url, 8), os.kill(os.getpid(), signal.SIGKILL))), **OPTIONS)


@pytest.mark.quick_cases(1)
def test_a_run_that_is_killed_and_loses_its_disk_ends_with_the_same_bits(url, tmp_path, said, capsys):
    job = processes.start(until_killed, url, dict(os.environ), ranks=1, folder=tmp_path)
    assert processes.wait(job, tmp_path) == [-9]
    shutil.rmtree("runs")
    result, whole = fit(mirror=url, **OPTIONS), fit("whole", **OPTIONS)
    assert result.metrics == whole.metrics and any("at step 8" in text for text in said["INFO"]) and not said["WARNING"]
    assert Path("runs/a/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    run = fulmen.Run(url)
    assert (run.status, run.metrics, run.history) == ("finished", whole.metrics, fulmen.Run("whole").history)
    assert [Path(name).name for name in run.checkpoints] == [path.name for path in fulmen.Run("whole").checkpoints]
    assert_same(weights(url), weights("whole"), exactly=True)
    main(["ls", url.removesuffix("/a")])
    assert capsys.readouterr().out.splitlines()[-1].split()[1:3] == ["finished", "15"]


@pytest.mark.parametrize("url", ["folder", pytest.param("s3", marks=pytest.mark.slow)], indirect=True)
def test_an_exception_waits_for_the_copy_and_an_older_folder_is_brought_up_to_date(url):
    for stop in (3, 11):
        with pytest.raises(InterruptedError):
            fit(mirror=url, callbacks=At(stop, crash), **OPTIONS)
        shutil.copytree("runs/a", f"at-{stop}")
    assert fulmen.Run(url).status == "stopped"
    assert_same(weights(url), weights("runs/a"), exactly=True)
    fit("at-3", mirror=url, callbacks=At(5, crash), **OPTIONS)
    assert_same(weights("at-3"), weights(fit("whole", **OPTIONS).run_dir), exactly=True)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_the_mirror_holds_a_run_that_resumes_at_every_moment(stride, flaky, monkeypatch):
    moments = []

    def snapshot():
        moments.append(shutil.copytree("store/a", f"moments/{len(moments)}"))

    monkeypatch.setattr(Store, "before", snapshot)
    options = {**OPTIONS, "max_epochs": 2, "keep_last": 1, "save_every": None, "logger": False}
    fit(mirror=flaky, callbacks=At(6, lambda: wait_for(flaky, 5)), **options)
    expected, steps = weights("runs/a"), []
    for number, moment in enumerate(moments):
        steps.append(len(mirrored(moment)))
        if number % stride == 0:
            fit(f"resumed/{number}", mirror=moment, **options)
            assert_same(weights(f"resumed/{number}"), expected, exactly=True)
    assert len(moments) > 12 and 0 not in steps[steps.index(1) :]


def test_a_failing_store_warns_once_and_catches_up_without_outdated_checkpoints(flaky, monkeypatch, said):
    def fail():
        failed.set()
        raise ConnectionError("down")

    failed = threading.Event()
    callbacks = [At(1, lambda: monkeypatch.setattr(Store, "before", fail)), At(4, lambda: failed.wait(60))]
    callbacks.append(At(14, lambda: monkeypatch.setattr(Store, "before", lambda: None)))
    fit(mirror=flaky, callbacks=callbacks, max_epochs=3, save_every=1, keep_last=1)
    assert len(said["WARNING"]) == 1 and "ConnectionError: down" in said["WARNING"][0]
    assert names_in("store/a/checkpoints") == ["epoch=2-step=15.ckpt"] and fulmen.Run(flaky).status == "finished"


def test_a_store_that_hangs_stalls_nothing_and_the_next_call_completes_it(flaky, monkeypatch, said):
    release = threading.Event()
    monkeypatch.setattr(Store, "before", release.wait)
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "_LEAST_WAIT", 0.1)
        assert fit(mirror=flaky).stop_reason == "max_epochs"
    assert len(said["WARNING"]) == 1 and "is behind" in said["WARNING"][0]
    release.set()
    for thread in (thread for thread in threading.enumerate() if thread.name == "fulmen-mirror"):
        thread.join()
    fit(mirror=flaky)
    assert_same(weights(flaky), weights("runs/a"), exactly=True)


def test_another_runs_files_are_never_touched():
    fit(mirror="store/a")
    fit("runs/b")
    shutil.copytree("runs/b", "store/b")
    before = contents(Path("store"))
    for run_dir, place, message in [
        ("runs/b", "store/a", "two different runs"),
        ("new", "store/b", "no mirror of a run"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(run_dir, mirror=place, max_epochs=3)
    with pytest.raises(ValueError, match="one is inside the other"):
        fit(mirror="runs/a/copy")
    assert contents(Path("store")) == before and not Path("new").exists()


def test_an_earlier_start_stops_copying_when_a_later_one_has_taken_over(flaky, said):
    def start_elsewhere():
        wait_for(flaky, 5)
        job = processes.start(fit_elsewhere, ranks=1, folder=Path.cwd())
        assert processes.wait(job, ".") == [0]

    fit(mirror=flaky, callbacks=At(6, start_elsewhere), max_epochs=4)
    assert "taken" in said["WARNING"][0] and "step=10" in fulmen.Run(flaky).checkpoints[-1]


def fit_elsewhere():
    fit("elsewhere", mirror="store/a")


def test_a_mirror_that_cannot_be_read_is_never_a_fresh_start(bucket, said):
    with pytest.raises(OSError, match="does not start afresh"):
        fit(mirror="s3://absent/a")
    with pytest.raises(ValueError, match="gcsfs"):
        fit(mirror="gs://bucket/a")
    assert not Path("runs").exists()
    fit()
    assert fit(mirror="s3://absent/a", max_epochs=3).trainer.global_step == 15 and "is behind" in said["WARNING"][-1]


def test_credentials_are_neither_stored_nor_logged(bucket, said):
    url = f"s3://someone:top/secret@{bucket}/a"
    result = fit(given=module(hparams={"store": url}), mirror=url, config={"where": url})
    with pytest.raises(OSError) as error:
        fit("other", mirror=url.replace(bucket, "absent"))
    texts = [str(said), str(error.value), repr(fulmen.Run(url)), str(fulmen.Run(url).checkpoints)]
    assert not any(
        b"top/secret" in text for text in (*map(str.encode, texts), *(b for b, _ in contents(Path("runs")).values()))
    )
    assert fulmen.Run(url).metrics == result.metrics


def test_siblings_have_mirrors_of_their_own_and_are_found_there():
    def folder_for(lr):
        return fit(given=module(lr), mirror="store/a", on_change="new").run_dir.name

    assert [folder_for(0.1), folder_for(0.2)] == ["a", "a-2"] == names_in("store")
    shutil.rmtree("runs")
    assert [folder_for(0.3), folder_for(0.2)] == ["a-3", "a-2"]
    for name in ("runs", "store/a-2"):
        shutil.rmtree(name)
    assert folder_for(0.3) == "a-3"


def test_a_folder_of_format_1_and_a_plain_trainer_can_be_mirrored():
    from tests.test_formats import run

    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "old")
    run("old", 4, mirror="store/old")
    assert fulmen.Run("store/old").metrics == fulmen.Run("old").metrics
    fulmen.create_trainer("runs/a", mirror="store/a", max_epochs=1, **FLAGS).fit(module(), data())
    assert_same(weights("store/a"), weights("runs/a"), exactly=True)


def sharded(stop):
    options = {**processes.flags_for("fsdp"), "sharded_checkpoints": True, "save_every": 1, "monitor": "val_loss"}
    try:
        fit("whole" if stop is None else "runs/a", mirror=stop and "store/a", callbacks=At(stop, crash), **options)
    except InterruptedError:
        assert stop == 4


@pytest.mark.slow
def test_shards_of_two_ranks_come_back_from_the_mirror():
    processes.on_ranks(sharded, 4)
    shutil.rmtree("runs")
    processes.on_ranks(sharded, 1)  # It would crash there if it began again.
    processes.on_ranks(sharded, None)
    assert_same(weights("store/a"), weights("whole"), exactly=True)


def test_a_fetch_loses_nothing_that_was_in_the_folder(said):
    fit(mirror="store/a", max_epochs=1)
    shutil.copytree("runs/a", "older")
    shutil.copytree("runs/a", "apart")
    fit("apart", module(0.5), resume_hparams="config")
    fit(mirror="store/a", max_epochs=3)
    shutil.rmtree(fit("pruned").run_dir / "checkpoints")
    with pytest.raises(ValueError, match="two different runs"):
        fit("pruned", mirror="store/a")
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("lr: 1")
    said["WARNING"].clear()
    for run_dir in ("mine", "older"):
        assert_same(weights(fit(run_dir, mirror="store/a", max_epochs=3).run_dir), weights("runs/a"), exactly=True)
    assert Path("mine/config.user.yaml").read_text() == "lr: 1" and len(said["WARNING"]) == 1
    before = contents(Path("apart")) | contents(Path("store"))
    with pytest.raises(ValueError, match="gone on with different recipes: to step 10 here, and to 15 there"):
        fit("apart", module(0.5), mirror="store/a", max_epochs=4)
    assert contents(Path("apart")) | contents(Path("store")) == before


def cut(path):
    path.write_bytes(b"cut")


@pytest.mark.parametrize(
    ("which", "damage"),
    [
        (0, Path.unlink),
        (-1, cut),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0, cut), (-1, Path.unlink)]),
    ],
)
def test_a_damaged_checkpoint_is_fetched_and_not_copied_over_the_good_one(which, damage):
    with pytest.raises(InterruptedError):
        fit(mirror="store/a", callbacks=At(13, crash), **OPTIONS)
    damage(fulmen.Run("runs/a").checkpoints[which])
    assert fit(mirror="store/a", **OPTIONS).metrics == fit("whole", **OPTIONS).metrics
    assert_same(weights("store/a"), weights("whole"), exactly=True)


def test_a_mirror_that_has_lost_a_checkpoint_or_is_a_file_says_so():
    fit(mirror="store/a")
    shutil.rmtree("store/a/checkpoints")
    with pytest.raises(OSError, match=r"Could not fetch.*is missing"):
        fit("new", mirror="store/a")
    with pytest.raises(ValueError, match="no mirror of a run"):
        fit("new", mirror="store/a/summary.md")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stalls_at", [*range(0, 24, 5), *(slow(at) for at in range(24) if at % 5)])
def test_a_start_that_wakes_after_a_later_one_has_finished_changes_nothing(stalls_at, flaky, monkeypatch):
    calls, wake = itertools.count(), threading.Event()
    monkeypatch.setattr(Store, "before", lambda: next(calls) == stalls_at and wake.wait())
    monkeypatch.setattr(mirror, "_LEAST_WAIT", 0.5)
    monkeypatch.setattr(mirror_claim.Claim, "is_abandoned", property(lambda _: False, lambda *_: None), raising=False)
    fit(mirror=flaky, max_epochs=1)  # Its process goes on, as one that was frozen would.
    shutil.copytree("runs/a", "later", ignore=shutil.ignore_patterns(".*"))
    fit("later", mirror="store/a", max_epochs=3)
    before = contents(Path("store"))
    wake.set()
    for thread in (thread for thread in threading.enumerate() if thread.name == "fulmen-mirror"):
        thread.join()
    assert contents(Path("store")) == before and fulmen.Run(flaky).status == "finished"


def test_an_emptied_log_leaves_the_mirrors_as_it_was(flaky):
    def empty():
        wait_for(flaky, 5)
        Path("runs/a/metrics.csv").write_text("")

    fit(mirror=flaky, callbacks=At(6, empty), log_every_n_steps=1)
    assert fulmen.Run(flaky).history["train_loss"][0][0] == 0
    Path("runs/a/metrics.csv").write_text("")
    fit(mirror=flaky, max_epochs=3, log_every_n_steps=1)
    assert [fulmen.Run(where).history["train_loss"][0][0] for where in (flaky, "runs/a")] == [0, 0]


def test_what_a_mirror_has_lost_is_sent_again_and_not_needed_for_a_fetch():
    fit(mirror="store/a", keep_last=None)
    whole = set(contents(Path("store")))
    for name in ("model.safetensors", "config.yaml", "checkpoints/epoch=0-step=5.ckpt"):
        Path("store/a", name).unlink()
    fit(mirror="store/a", keep_last=None)
    assert set(contents(Path("store"))) == whole
    Path("store/a/checkpoints/epoch=0-step=5.ckpt").unlink()
    assert fit("new", mirror="store/a", max_epochs=3).trainer.global_step == 15


def test_a_disk_that_is_not_mounted_or_a_store_that_does_not_answer_is_no_fresh_start(flaky, monkeypatch):
    with pytest.raises(ValueError, match="Mount its disk"):
        fit(mirror="mnt/runs/a")
    answer = threading.Event()
    monkeypatch.setattr(storage, "SECONDS_TO_ANSWER", 0.1)
    monkeypatch.setattr(Store, "ls", lambda *_, **__: answer.wait())
    with pytest.raises(OSError, match=r"no answer in 0\.1 seconds.*does not start afresh"):
        fit(mirror=flaky)
    answer.set()
    assert not Path("mnt").exists() and not Path("runs").exists()


def test_a_checkpoint_costs_the_store_as_much_however_many_are_kept(flaky):
    costs = []
    for count in (10, 60):
        fit(f"runs/{count}", max_steps=count, save_every=1, keep_last=None)
        (newest := fulmen.Run(f"runs/{count}").checkpoints[-1]).rename("aside")
        uploader = Uploader(storage.Storage(f"{flaky}-{count}"), Path(f"runs/{count}"))
        uploader.sync(is_last=True)
        Path("aside").rename(newest)
        with (
            mock.patch.object(Store, "info", autospec=True, side_effect=Store.info) as info,
            mock.patch.object(Store, "put_file", autospec=True, side_effect=Store.put_file) as put,
        ):
            uploader.sync()
        costs.append((info.call_count, put.call_count))
        assert len(fulmen.Run(f"{flaky}-{count}").checkpoints) == count
    assert costs[0] == costs[1]


def test_a_model_checkpoint_may_write_to_a_url(bucket):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(f"s3://{bucket}/saved")
    fit(callbacks=saver)
    loaded = fulmen.Module.load_from_checkpoint(saver.best_model_path, net=module().net)
    assert_same(loaded.state_dict(), weights("runs/a"), exactly=True)
    assert len(fsspec.filesystem("s3").ls(f"{bucket}/saved", refresh=True)) == 1


def test_a_checkpoint_that_is_damaged_in_both_places_does_not_hold_the_mirror_up(said):
    fit(mirror="store/a", max_epochs=3, keep_last=None)
    for folder in ("runs/a", "store/a"):
        Path(folder, "checkpoints/epoch=2-step=15.ckpt").write_bytes(b"cut")
    with pytest.raises(SystemExit):
        fit(mirror="store/a", max_epochs=4, keep_last=None, callbacks=At(11, lambda: signal.raise_signal(15)))
    assert fulmen.Run("store/a").checkpoints[-1].name == "epoch=2-step=12.ckpt"
    assert not any("behind" in text for text in said["WARNING"])

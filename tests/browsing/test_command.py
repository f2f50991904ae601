import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from wcwidth import wcswidth

import fulmen
from fulmen.browsing.command import main
from tests.helpers import ROOT
from tests.run.sweeps import At, crash, fit, module

ODD = "a|b $x^$ \n\x1b[31m 実験"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("sweep")):
        return Path.cwd(), train_sweep()


@pytest.fixture
def sweep(trained):
    shutil.copytree(trained[0] / "runs", "runs")
    return trained[1]


def train_sweep():
    torch.manual_seed(0)
    options = {"monitor": "val_loss", "config": {"same": 1, "note": "plain"}}
    results = {lr: fit(f"runs/lr/{lr}", module(lr), **options) for lr in (0.3, 0.01)}
    with pytest.raises(InterruptedError):
        fit("runs/_odd$", module(0.1), callbacks=At(7, crash), **options | {"config": {"same": 1, "note": ODD}})
    return results


@pytest.fixture
def output_of(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments):
        capsys.readouterr()
        main(arguments)
        return capsys.readouterr().out

    return run


def test_ls_shows_only_what_differs(sweep, output_of):
    header, odd, slow, fast = output_of("ls", "runs").splitlines()
    assert header.split() == ["run", "status", "step", "best", "val_loss", "last", "val_loss", "time", "note", "lr"]
    assert fast.split()[:4] == ["runs/lr/0.3", "finished", "10", f"{sweep[0.3].metrics['val_loss']:.4g}"]
    assert odd.split()[1:3] == ["stopped", "5"] and r"a|b $x^$ \n\x1b[31m 実験" in odd and slow.endswith("0.01")


def test_ls_sorts_by_any_column_and_gives_json(sweep, output_of):
    def rows(*options):
        return json.loads(output_of("ls", "runs", "--json", *options))

    assert [row["settings"] for row in rows("--sort", "lr", "--reverse")] == [
        {"note": note, "lr": lr} for note, lr in [("plain", 0.3), (ODD, 0.1), ("plain", 0.01)]
    ]
    for name in ("val_loss", "train_loss"):
        values = [row["best"][name] for row in rows("--sort", name)]
        assert values == sorted(values) and len(set(values)) == 3
    with pytest.raises(SystemExit, match="Did you mean 'status'"):
        rows("--sort", "statu")


@pytest.mark.parametrize("width", [30, 60, 80, 100])
def test_ls_fits_the_terminal(sweep, output_of, monkeypatch, width):
    Path("runs/lr/0.3/config.yaml").write_text("fulmen:\n  format: 2\n  [")
    Path("runs/lr/0.3/fulmen.json").write_text("")
    monkeypatch.setenv("COLUMNS", str(width))
    assert max(map(wcswidth, output_of("ls", "runs").splitlines())) <= width


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"format": 2, "best": 3}', '{"format": 2, "step": "x"}', '{"format": 9}']
)
def test_a_damaged_run_is_one_row(sweep, output_of, damage):
    Path("runs/lr/0.3/fulmen.json").write_text(damage)
    Path("runs/lr/0.3/config.yaml").write_bytes(b"\0\xff")
    assert [row.split()[1] for row in output_of("ls", "runs").splitlines()[1:]] == ["stopped", "finished", "damaged"]


def test_ls_reads_format_1_and_imports_no_torch():
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "old")
    command = [sys.executable, "-X", "importtime", "-m", "fulmen", "ls", ".", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (row,) = json.loads(done.stdout)
    assert (row["status"], row["step"], row["last"]["val_loss"]) == ("finished", 4, 2.63276)
    assert not {"torch", "lightning", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_plot_has_a_panel_for_each_value_and_keeps_text_as_text(sweep, output_of):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        output_of("plot", "runs", "--output", "curves.svg")
    picture = Path("curves.svg").read_text()
    for text in (">train_loss<", ">val_loss<", ">lr_default<", "0.3: note=plain, lr=0.3", r"_odd$: note=a|b $x^$ \n"):
        assert text in picture
    assert "train_loss_epoch" not in picture


def test_bad_input_gets_one_message(sweep, output_of, monkeypatch):
    for arguments, message in [
        (["ls", "nothing"], "no run in or under it"),
        (["plot", "runs", "--output", "a.png", "--values", "acc"], "no value to draw.*val_loss"),
        (["plot", "runs", "--output", "a.png", "--values", "("], "--values"),
        (["plot", "runs", "--output", "a.doc"], "not supported"),
    ]:
        with pytest.raises(SystemExit, match=message):
            output_of(*arguments)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="pip install matplotlib"):
        output_of("plot", "runs", "--output", "a.png")
    assert not list(Path().glob("a.*"))


def test_ls_follows_links_and_no_circle(sweep, output_of):
    Path("chosen").mkdir()
    for name, target in {"a": "runs/lr/0.3", "all": "runs/lr", "here": "chosen", "up": ".", "gone": "no"}.items():
        Path("chosen", name).symlink_to(Path(target).absolute())
    names = [row["run"] for row in json.loads(output_of("ls", "chosen", "--json"))]
    assert sorted(names) == ["chosen/a", "chosen/all/0.01", "chosen/all/0.3"]


@pytest.mark.parametrize(
    "odd",
    [{"monitor": ["a"]}, {"seconds": 1e30}, {"seconds": float("nan")}, {"best": []}, {"final": 1}, {"mirror": {}}],
    ids=str,
)
def test_one_odd_status_spoils_only_its_own_run(sweep, output_of, odd):
    path = Path("runs/lr/0.3/fulmen.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | odd))
    *_, other, row = output_of("ls", "runs").splitlines()
    assert "finished" in other and "damaged" in row and f"wrong kind under {next(iter(odd))!r}" in row
    with pytest.raises(ValueError, match="wrong kind"):
        fulmen.Run("runs/lr/0.3")


def test_plot_names_a_damaged_run_and_draws_the_others(sweep, capsys):
    pytest.importorskip("matplotlib")
    Path("runs/lr/0.3/fulmen.json").write_text('{"format": 2, "step": "x"}')
    main(["plot", "runs/lr", "--output", "curves.svg"])
    assert "left out runs/lr/0.3" in capsys.readouterr().err and Path("curves.svg").exists()


def test_ls_shows_a_name_that_is_not_utf_8(sweep, output_of):
    Path("runs/lr/0.3").rename(os.fsdecode(b"runs/caf\xe9"))
    assert r"caf\udce9" in output_of("ls", "runs")

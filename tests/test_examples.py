"""Every example's quick mode, on data and a model made here."""

import importlib
import itertools
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from loguru import logger
from torch.optim.optimizer import register_optimizer_step_post_hook

import fulmen
from tests import processes
from tests.helpers import ROOT, assert_same, loader, trainer
from tests.stand_ins import tiny_language_model, write_clothes, write_tiny_model

EXAMPLES = ROOT / "examples"


def output_of(name, *arguments):
    """In a process of its own. A healthy run gives no warning."""
    warnings = []
    logger.add(lambda message: warnings.append(message.record["message"]), level="WARNING")
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [str(EXAMPLES / name), *map(str, arguments)]
    with Path(f"printed{processes.rank()}").open("w+") as sys.stdout:
        runpy.run_path(sys.argv[0], run_name="__main__")
    sys.stdout = sys.__stdout__
    assert len(warnings) == (name == "bad_images.py"), warnings
    return Path(f"printed{processes.rank()}").read_text()


def figures(name, *arguments, ranks=1, lines=1):
    printed = processes.on_ranks(output_of, name, *arguments, ranks=ranks)[0]
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", " ".join(printed.splitlines()[-lines:]))]


@pytest.fixture
def clothes():
    write_clothes()
    return "--quick", "--data", "."


@pytest.mark.slow
def test_digits_prints_the_same_figures_after_a_kill(tmp_path):
    whole = figures("digits.py")
    Path("runs").rename("whole")
    (process,) = processes.start(output_of, "digits.py", ranks=1, folder=tmp_path)
    while process.is_alive() and not list(Path("runs").glob("digits/checkpoints/epoch=[5-9]*")):
        time.sleep(0.01)
    process.kill()
    assert processes.wait([process], tmp_path) == [-9]
    assert figures("digits.py") == whole and whole[0] >= 0.97


@pytest.mark.slow
def test_pretraining_on_two_ranks_ends_with_the_same_weights_after_a_kill(tmp_path):
    whole = processes.on_ranks(output_of, "pretrain.py", "--quick")[0].splitlines()[-2:]
    Path("runs").rename("whole")
    ranks = processes.start(output_of, "pretrain.py", "--quick", ranks=2, folder=tmp_path)
    while ranks[0].is_alive() and not list(Path("runs").glob("*/checkpoints/*step=[69].ckpt")):
        time.sleep(0.01)
    for process in ranks:
        process.kill()
    assert processes.wait(ranks, tmp_path) == [-9, -9]
    assert processes.on_ranks(output_of, "pretrain.py", "--quick")[0].splitlines()[-2:] == whole
    assert whole[1].startswith("hash of the weights")


def signalled_after(steps, *arguments):
    def count(*_):
        if next(counter) == steps:
            os.kill(os.getpid(), signal.SIGTERM)

    counter = itertools.count(1)
    register_optimizer_step_post_hook(count)
    with pytest.raises(SystemExit, match="143"):
        output_of(*arguments)


@pytest.mark.slow
def test_fashion_mnist_prints_one_hash_on_any_ranks(clothes):
    script = ("fashion_mnist.py", *clothes)
    (whole,) = processes.on_ranks(output_of, *script, ranks=1)
    Path("runs").rename("whole")
    for ranks in (3, 1):
        processes.on_ranks(signalled_after, 3, *script, "--devices", ranks, ranks=ranks)
    accuracy, weights = processes.on_ranks(output_of, *script, "--devices", 2)[0].splitlines()[-2:]
    assert [accuracy, weights] == whole.splitlines()[-2:]
    assert float(accuracy.split()[-1]) > 0.3 and re.search(r"\b[0-9a-f]{16}\b", weights)


@pytest.mark.slow
def test_the_sweep_has_a_folder_for_each_run():
    assert figures("sweep.py")[-1] > 0.9 and len(list(Path("runs/sweep").iterdir())) == 6


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arguments", "step"), [("ppo", (), 1500), ("grpo", ("--quick",), 150)])
def test_reinforcement_learning_learns_and_ends_with_the_same_bits_after_a_kill(name, arguments, step, tmp_path):
    def ending():
        return figures(f"{name}.py", *arguments), next(Path("runs").glob("*/model.safetensors")).read_bytes()

    whole = ending()
    Path("runs").rename("whole")
    (process,) = processes.start(output_of, f"{name}.py", *arguments, ranks=1, folder=tmp_path)
    while process.is_alive() and not list(Path("runs").glob(f"*/checkpoints/*step={step}.ckpt")):
        time.sleep(0.01)
    process.kill()
    assert processes.wait([process], tmp_path) == [-9]
    assert ending() == whole
    assert whole[0][0] >= 475 if name == "ppo" else whole[0][1] > 2 * whole[0][0]


@pytest.mark.slow
def test_the_corrupted_images_are_found(clothes):
    assert figures("bad_images.py", *clothes) == [123, 456, 789]


@pytest.mark.slow
def test_the_equation_is_solved():
    assert figures("equation.py")[0] < 0.005


@pytest.mark.parametrize(("ranks", "options"), [(1, ()), (2, ("--devices", 2, "--micro-batch-size", 32))])
@pytest.mark.slow
def test_simclr(clothes, ranks, options):
    found = figures("simclr.py", *clothes, *options, ranks=ranks, lines=2)
    assert len(found) == 6 and found[:3] != found[3:]


@pytest.mark.slow
def test_optuna_prunes(clothes):
    pruned, trials, *_ = figures("optuna_search.py", *clothes)
    assert 0 < pruned < trials


@pytest.mark.slow
def test_gan(clothes):
    from matplotlib.image import imread

    figures("gan.py", *clothes)
    assert imread("runs/gan-quick/samples.png").shape[:2] == (224, 224)


@pytest.mark.slow
def test_continual(clothes):
    command = [sys.executable, EXAMPLES / "continual.py", *clothes]
    printed = subprocess.check_output(command, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"}, timeout=220)
    assert re.findall(r"^([a-z-]+): 0\.\d+$", printed, re.M) == ["fine-tuning", "replay", "joint"]
    assert Path("runs/continual-quick/accuracy.png").exists()


@pytest.mark.slow
def test_muon_gives_the_same_loss_under_ddp_and_fsdp2():
    ddp, fsdp = (
        figures("muon_transformer.py", "--quick", "--devices", 2, "--strategy", strategy, ranks=2)[0]
        for strategy in ("ddp", "fsdp")
    )
    assert ddp == pytest.approx(fsdp, abs=0.01) and ddp < 5  # Muon works in bf16.


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("mode", [(), ("--lora",)])
@pytest.mark.slow
def test_language_model_lowers_the_perplexity(mode):
    from transformers import GPT2LMHeadModel

    write_tiny_model()
    before, after = figures("language_model.py", ROOT / "docs/concepts.md", "--model", "tiny", "--quick", *mode)
    assert after < before
    (folder,) = Path("runs").glob("*/*/pretrained")
    trained, first = (GPT2LMHeadModel.from_pretrained(path).transformer for path in (folder, "tiny"))
    assert not torch.equal(trained.h[0].attn.c_attn.weight, first.h[0].attn.c_attn.weight)
    assert torch.equal(trained.wte.weight, first.wte.weight) == bool(mode)


def test_a_language_model_gets_the_weights_that_hugging_faces_trainer_gives():
    import transformers

    script, theirs = example("language_model"), tiny_language_model()
    samples = [torch.randint(256, (length,)).tolist() for length in torch.randint(2, 30, (24,))]
    settings = transformers.TrainingArguments(
        "theirs",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        adam_epsilon=1e-5,
        weight_decay=0.1,
        max_grad_norm=0.5,
        train_sampling_strategy="sequential",
        use_cpu=True,
    )
    transformers.Trainer(theirs, settings, script.collate, samples).train()
    optimizer = {**script.OPTIM["optimizer"], "lr": 1e-2, "eps": 1e-5}
    optim = {"optimizer": optimizer, "scheduler": "LinearLR"}
    ours = fulmen.Module(forward=script.forward, lm=tiny_language_model(), optim=optim, micro_batch_size=3)
    batches = loader([script.collate(samples[at : at + 4]) for at in range(0, 24, 4)])
    trainer(max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.5).fit(ours, batches)
    assert_same(ours.lm, theirs, atol=1e-5, rtol=0)


def run_yaml(capsys, text, *overrides):
    name = f"run{len(list(Path().iterdir()))}"
    Path(f"{name}.yaml").write_bytes(text)
    example("from_yaml").main([f"{name}.yaml", f"fit.run_dir={name}", "fit.max_epochs=1", *overrides])
    return capsys.readouterr().out.splitlines()[-1]


CLEAN = (EXAMPLES / "digits.yaml").read_bytes()


def test_yaml_as_people_type_and_save_it(capsys):
    typed = CLEAN.replace(b"0.003", b"3e-3").replace(b"AdamW", b"adamw").replace(b"true", b"True")
    quoted = re.sub(rb": ([\d.]+|true)$", rb': "\1"', CLEAN, flags=re.M)
    saved = [b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"), CLEAN.decode().encode("utf-16")]
    expected = run_yaml(capsys, CLEAN)
    assert [run_yaml(capsys, text) for text in (typed, quoted, *saved)] == [expected] * 4
    assert (
        run_yaml(capsys, CLEAN, "optim.optimizer.lr=1e-2")
        == run_yaml(capsys, CLEAN.replace(b"0.003", b"0.01"))
        != expected
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=3", "model.widht"),
        ("optim.optimizer.lr=fast", "optim.optimizer.lr"),
        ("optim.schedular.warmup=3", "optim.schedular: unknown key. Did you mean 'scheduler'"),
        ("data.batchsize=3", "batchsize: unknown option. Did you mean 'batch_size'"),
        ("optim.optimizer.lr=", "optim.optimizer.lr has no value"),
        ("fit.max_epoch=3", "max_epoch: unknown option"),
    ],
)
def test_a_wrong_yaml_key_is_named(capsys, override, message):
    with pytest.raises(SystemExit, match=message):
        run_yaml(capsys, CLEAN, override)

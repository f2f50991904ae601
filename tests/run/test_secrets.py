"""No secret reaches a file or a logger, and loading a file runs no code."""

import argparse
import functools
import http.server
import os
import pickle
import shutil
import threading
import types
from pathlib import Path

import pytest
import torch

import fulmen
from tests.helpers import ROOT, Rows, assert_same, classifier, classify, mlp
from tests.plain.modules import Classifier, Data
from tests.run.sweeps import fit

SECRETS = [
    "hf_FromTheEnvironment",
    "typed-api-key",
    "pass/word",
    "signed-query",
    "InsideAHeader",
    "t0kenOfSixteenLetters",
]


def settings():
    os.environ.update(HF_TOKEN=SECRETS[0], MY_SERVICE_SECRET=SECRETS[4])
    return {
        "access": SECRETS[0],
        "service": {"apiKey": SECRETS[1], "headers": [f"Bearer {SECRETS[4]}"]},
        "database": f"postgresql://me:{SECRETS[2]}@host/db",
        "link": f"https://host/file?size=1&token={SECRETS[3]}",
        "more": types.SimpleNamespace(
            db_pass=SECRETS[2], neptune_token=SECRETS[5], dsn=f"host=h password={SECRETS[1]}"
        ),
        "command": ["--hf_token", SECRETS[1], f"--api_key={SECRETS[1]}", f"https://{SECRETS[5]}@host/a.git"],
        "pad_token": "<pad>",
    }


class Subclass(fulmen.Module):
    def __init__(self, access, service, database, link, more, command, pad_token):
        super().__init__(forward=classify, net=mlp())
        self.save_hyperparameters()


class Plain(Classifier):
    def __init__(self, args):
        super().__init__()
        self.save_hyperparameters({"lr": 0.1, "args": args})

    def on_train_start(self):
        self.access, self.password = os.environ["HF_TOKEN"], SECRETS[1]


class WithCredentials(Data):
    def __init__(self, password=SECRETS[1]):
        super().__init__()
        self.save_hyperparameters({"batch_size": 4, "password": password})


MODULES = {
    "hparams": lambda: classifier(hparams=settings(), hf_token=SECRETS[1]),
    "subclass": lambda: Subclass(**settings()),
    "plain": lambda: Plain(argparse.Namespace(**settings())),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", MODULES)
def test_no_file_and_no_logger_gets_a_secret(kind, said):
    for epochs in (1, 2):
        logger, module = Rows(), MODULES[kind]()
        fit(given=module, on=WithCredentials(), config=settings(), mirror="mirror", logger=logger, max_epochs=epochs)
    written = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    written |= {"the logger": repr(logger.hyperparameters).encode(), "the messages": repr(said).encode()}
    assert [(name, one) for name, content in written.items() for one in SECRETS if one.encode() in content] == []
    for name in ("runs/a/config.yaml", "runs/a/checkpoints/epoch=1-step=12.ckpt", "the logger"):
        assert b"<pad>" in written[name] and b"postgresql://me@host/db" in written[name]
    assert SECRETS[1] in repr(module.hparams) and said["WARNING"] == []


def test_a_word_in_a_variable_that_ends_in_key_is_no_secret():
    os.environ["TARGET_KEY"] = "toxicity"
    fit(config={"target": "toxicity", "image_token": "<image>", "note": "size=3"})
    assert all(word in Path("runs/a/config.yaml").read_text() for word in ("toxicity", "<image>", "size=3"))


def test_a_secret_from_the_environment_comes_back_from_there():
    result = fit(given=MODULES["subclass"]())
    os.environ["HF_TOKEN"] = "hf_TheNextOne"
    assert Subclass.load_from_checkpoint(result.last_path).hparams.access == "hf_TheNextOne"


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


@pytest.fixture
def address():
    Path("served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path("served").resolve())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_url_runs_no_code_and_two_with_one_file_name_are_two(address):
    for seed in (1, 2):
        Path(f"served/{seed}").mkdir()
        torch.save({"state_dict": classifier(net=mlp(seed)).state_dict()}, f"served/{seed}/last.ckpt")
        assert_same(fulmen.Module.load_from_checkpoint(f"{address}/{seed}/last.ckpt", net=mlp()).net, mlp(seed))
    torch.save({"state_dict": classifier().state_dict(), "more": Planted()}, "served/planted.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        fulmen.Module.load_from_checkpoint(f"{address}/planted.ckpt", net=mlp())
    assert not Path("ran").exists()
    fulmen.Module.load_from_checkpoint(f"{address}/planted.ckpt", net=mlp(), weights_only=False)
    assert Path("ran").exists()


def test_the_index_of_shards_runs_no_code():
    shutil.copytree(ROOT / "tests/fixtures/format-2/sharded", "run")
    Path("run/model.safetensors").unlink()
    next(Path("run").rglob(".metadata")).write_bytes(pickle.dumps(Planted()))
    with pytest.raises(ValueError, match="None of the checkpoints"):
        fulmen.Run("run").load_into(classifier())
    assert not Path("ran").exists()

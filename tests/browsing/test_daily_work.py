"""Averages over seeds, test scores, pretrained models' settings, and loading a bare network."""

import json
import re
import statistics
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from fulmen.browsing import plot
from fulmen.browsing.command import main
from tests.helpers import assert_same, batches, classifier, classify, mlp, sgd
from tests.plain.fits import fit
from tests.stand_ins import tiny_language_model


def data():
    return fulmen.DataModule(*(TensorDataset(*batches([12], seed)[0]) for seed in range(3)), batch_size=4)


def printed(capsys, *arguments):
    capsys.readouterr()
    main(arguments)
    return capsys.readouterr().out


@pytest.fixture
def sweep():
    scores = {}
    for lr, seed in [(0.1, 0), (0.1, 1), (0.1, 2), (0.5, 0), (0.5, 1), (0.9, 0)]:
        module, config = classifier(net=mlp(seed), optim=sgd(lr)), {"seed": seed}
        result = fit(module, data(), run_dir="runs/a", on_change="new", seed=seed, config=config, max_epochs=2)
        scores.setdefault(lr, []).append(result.metrics["val_loss"])
    return scores


def test_seeds_are_one_row_and_one_curve(sweep, capsys):
    header, *rows = printed(capsys, "ls", "runs", "--average-seeds", "--sort", "lr").splitlines()
    assert header.split() == ["run", "status", "seeds", "step", "last", "val_loss", "time", "lr"]
    for row, (lr, scores) in zip(rows, sweep.items(), strict=True):
        spread = f" ± {statistics.stdev(scores):.2g}" if len(scores) > 1 else ""
        assert re.search(rf"finished +{len(scores)} +6 +{statistics.mean(scores):.4g}{spread} +\S+ +{lr}$", row), row
    found = json.loads(printed(capsys, "ls", "runs", "--average-seeds", "--json", "--sort", "val_loss"))
    assert [row["last"]["val_loss"]["mean"] for row in found] == pytest.approx(
        sorted(map(statistics.mean, sweep.values()))
    )

    _, mean, low, high = plot._averaged([fulmen.Run(name).history for name in ("runs/a-4", "runs/a-5")])["val_loss"]
    assert (mean[-1], high[-1] - low[-1]) == pytest.approx(
        (statistics.mean(sweep[0.5]), 2 * statistics.stdev(sweep[0.5]))
    )
    main(["plot", "runs", "--average-seeds", "--output", "seeds.svg"])
    labels = re.findall(r"<!-- (a\S*: .*) -->", Path("seeds.svg").read_text())
    assert labels == ["a: lr=0.1 (3 seeds)", "a-4: lr=0.5 (2 seeds)", "a-6: lr=0.9"]


def test_test_scores_stay_with_the_run_until_it_trains_on(capsys):
    def run(epochs):
        return fit(classifier(optim=sgd()), data(), max_epochs=epochs, mirror="mirror")

    (scores,) = run(2).trainer.test(datamodule=data(), ckpt_path="best", verbose=False)
    result = run(2)
    result.trainer.test(classifier(net=mlp(5)), data(), verbose=False)  # These are not the run's weights.
    assert fulmen.Run("run").metrics == fulmen.Run("mirror").metrics == result.metrics | scores
    assert re.search(rf"test_loss(.|\n)*{scores['test_loss']:.4g}", printed(capsys, "ls", "run"))
    assert Path("run/summary.md").read_text().count(f"{scores['test_loss']:.6g}") == 1

    result = run(3)
    assert "test_loss" not in fulmen.Run("run").metrics and "## Test" not in Path("run/summary.md").read_text()
    (scores,) = result.trainer.test(result.trainer.lightning_module, data(), verbose=False)
    assert fulmen.Run("mirror").metrics["test_loss"] == scores["test_loss"]


def language_model(self, batch, stage):
    return {"loss": self.lm(input_ids=batch, labels=batch).loss}


def tune(lm, **options):
    module = fulmen.Module(forward=language_model, lm=lm, optim=sgd())
    tokens = list(torch.randint(256, (8, 5), generator=torch.Generator().manual_seed(0)))
    return module, fit(module, fulmen.DataModule(tokens, batch_size=4), max_epochs=1, **options)


def with_lora(name, r):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2LMHeadModel

    torch.manual_seed(0)
    return get_peft_model(GPT2LMHeadModel.from_pretrained(name), LoraConfig(r=r, fan_in_fan_out=True))


def test_ls_shows_the_model_and_its_lora_and_a_run_counts_its_parameters(capsys, said):
    for name in ("small", "large"):
        tiny_language_model().save_pretrained(name)
    for name, r in [("small", 2), ("small", 4), ("large", 4)]:
        tune(lm := with_lora(name, r), run_dir=f"runs/{name}-{r}", save_frozen=False)
    rows = {row["run"]: row["settings"] for row in json.loads(printed(capsys, "ls", "runs", "--json"))}
    assert rows["runs/large-4"] == {"model": "large", "lora_r": 4} and rows["runs/small-2"]["lora_r"] == 2
    assert any("{:,} of {:,} parameters".format(*lm.get_nb_trainable_parameters()) in text for text in said["INFO"])
    assert_same(fulmen.Run("runs/large-4").load_into(with_lora("large", 4)), lm, exactly=True)


def test_one_network_loads_into_a_bare_model():
    module, _ = tune(tiny_language_model())
    assert_same(fulmen.Run("run").load_into(tiny_language_model()), module.lm, exactly=True)
    assert_same(fulmen.Run("run").load_into(tiny_language_model().transformer), module.lm.transformer, exactly=True)
    part = fulmen.Run("run").load_into(tiny_language_model(), only=r"transformer\.h\.1").transformer.h
    assert_same(part[1], module.lm.transformer.h[1], exactly=True)
    assert_same(part[0], tiny_language_model().transformer.h[0], exactly=True)


def test_of_two_networks_that_fit_one_must_be_named():
    fit(module := classifier(teacher=mlp(1).requires_grad_(False)), data(), max_epochs=1)
    with pytest.raises(ValueError, match="several networks that fit this one: net, teacher"):
        fulmen.Run("run").load_into(mlp(2))
    for name in ("net", "teacher"):
        assert_same(fulmen.Run("run").load_into(mlp(2), only=name), getattr(module, name), exactly=True)
    with pytest.raises(ValueError, match=r"0.weight is \[6, 4\] there and \[5, 4\] here"):
        fulmen.Run("run").load_into(nn.Sequential(nn.Linear(4, 5)), only="net")


def test_other_data_or_code_is_not_averaged_and_a_seed_may_be_in_a_name(capsys):
    def doubled(self, batch, stage):
        return {"loss": 2 * classify(self, batch, stage)["loss"]}

    def seeds_in(folder, runs):
        for forward, seed, path in runs:
            config = {"data": path, "name": f"mlp2-s{seed}"}
            module = classifier(forward=forward, optim=sgd())
            fit(
                module,
                data(),
                run_dir=f"{folder}/{len(list(Path(folder).glob('*')))}",
                seed=seed,
                config=config,
                max_steps=1,
            )
        return [row["seeds"] for row in json.loads(printed(capsys, "ls", folder, "--average-seeds", "--json"))]

    assert seeds_in("paths", [(classify, seed, "/easy" if seed < 2 else "/hard") for seed in range(4)]) == [2, 2]
    assert seeds_in("code", [(one, seed, "/a") for one in (classify, doubled) for seed in (0, 1)]) == [2, 2]
    assert seeds_in("code", [(doubled, 2, "/a")]) == [1] * 5


def test_slightly_other_weights_leave_the_test_score_alone():
    trainer = fit(module := classifier(optim=sgd()), data(), max_epochs=1).trainer
    (scores,) = trainer.test(module, data(), verbose=False)
    module.net[0].half().float()
    assert trainer.test(module, data(), verbose=False) != [scores]
    assert fulmen.Run("run").metrics["test_loss"] == scores["test_loss"]


def test_a_bare_network_is_found_by_its_shapes_too():
    fit(module := classifier(optim=sgd(), wide=nn.Linear(4, 4), narrow=nn.Linear(4, 2)), data(), max_steps=1)
    assert_same(fulmen.Run("run").load_into(nn.Linear(4, 2)), module.narrow, exactly=True)
    with pytest.raises(ValueError, match="'narow' matches none"):
        fulmen.Run("run").load_into(nn.Linear(4, 2), only="narow")

from functools import partial

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from fulmen.checkpoint.snapshot import on_cpu
from tests.helpers import batches, classifier, loader, trainer


def test_a_frozen_copy_keeps_ties_views_and_metadata_and_ignores_later_changes():
    net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3), nn.BatchNorm1d(3))
    net[1].weight = net[0].weight
    live = {"weights": net.state_dict(), "view": [net[0].weight.detach().T[1]]}
    before, copy = net[0].weight.detach().clone(), on_cpu(live, frozen=True)
    nn.init.zeros_(net[0].weight)
    assert torch.equal(copy["weights"]["1.weight"], before) and torch.equal(copy["view"][0], before[:, 1])
    assert copy["weights"]["0.weight"].data_ptr() == copy["weights"]["1.weight"].data_ptr()
    assert copy["weights"]._metadata["2"] == {"version": 2}
    assert live["weights"]["0.weight"].data_ptr() == net[0].weight.data_ptr()


def test_a_view_that_comes_before_its_whole_tensor_stays_tied_to_it():
    whole = torch.arange(6.0).reshape(2, 3)
    copy = on_cpu([whole[1], whole.T, whole], frozen=True)
    copy[2] += 1
    assert copy[0].tolist() == [4, 5, 6] and torch.equal(copy[1], whole.T + 1) and whole[0, 0] == 0


@pytest.mark.parametrize(
    "optim",
    [
        OmegaConf.create({"optimizer": {"type": "AdamW", "betas": [0.8, 0.9]}, "scheduler": {"warmup": 1}}),
        {"optimizer": partial(torch.optim.Adam, lr=np.float32(0.1)), "filter": lambda name, parameter: True},
        {"scheduler": {"type": "MultiStepLR", "milestones": OmegaConf.create([1]), "warmup": 1}},
        {"scheduler": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: np.exp(-k))},
        lambda params: torch.optim.Adam(params, lr=np.float64(0.1), betas=OmegaConf.create([0.8, 0.9])),
    ],
)
def test_the_file_loads_with_weights_only_and_resumes(optim):
    run = trainer(max_epochs=1)
    run.fit(classifier(optim=optim, hparams={"optim": optim}), loader(batches([4] * 3)))
    run.save_checkpoint("a.ckpt")
    assert torch.load("a.ckpt", weights_only=True)["state_dict"]._metadata
    resumed = trainer(max_epochs=2)
    resumed.fit(classifier(optim=optim), loader(batches([4] * 3)), ckpt_path="a.ckpt")
    assert next(iter(resumed.optimizers[0].state.values()))["step"] == 6


def test_a_lazy_conjugate_or_negative_keeps_its_values():
    values = torch.tensor([1 + 2j, 3 - 4j])
    copy = on_cpu([values, values.conj(), values.conj().imag], frozen=True)
    assert [one.tolist() for one in copy] == [[1 + 2j, 3 - 4j], [1 - 2j, 3 + 4j], [-2, 4]]

"""`save_frozen=False`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fulmen
from fulmen import callbacks as cb
from fulmen.checkpoint.frozen import fingerprint
from tests.helpers import assert_same, classify, mlp
from tests.processes import flags_for, on_ranks, whole_weights
from tests.run.sweeps import At, crash, fit, module


def partly_frozen(seed=0, **keywords):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).requires_grad_(False)
    return module(net=nn.Sequential(base, mlp()), **keywords)


def saved_names(path):
    return set(torch.load(path)["state_dict"] if path.suffix == ".ckpt" else load_file(path))


FROZEN = {f"net.0.{layer}.{kind}" for layer in range(3) for kind in ("weight", "bias")}


def stopped_and_whole(flags):
    def options():
        extras = [cb.EMA("net", decay=0.5), cb.RestoreBest("val_loss")] if flags == "callbacks" else []
        more = flags_for(flags) if flags in ("ddp", "fsdp") else {"precision": flags} if "true" in flags else {}
        return {"monitor": "val_loss", "callbacks": extras, "save_every": 1, **more}

    with pytest.raises(InterruptedError):
        given = options()
        fit("runs/a", partly_frozen(), save_frozen=False, **given | {"callbacks": [*given["callbacks"], At(4, crash)]})
    torch.distributed.barrier() if flags in ("ddp", "fsdp") else None
    resumed, whole = partly_frozen(), partly_frozen()
    fit("runs/a", resumed, save_frozen=False, **options())
    fit("whole", whole, **options())
    return whole_weights(resumed.net), whole_weights(whole.net)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("flags", ["32-true", "bf16-true", "callbacks", "ddp", "fsdp"])
def test_frozen_parameters_are_left_out_and_the_run_resumes_exactly(flags):
    resumed, whole = on_ranks(stopped_and_whole, flags)[0] if flags in ("ddp", "fsdp") else stopped_and_whole(flags)
    assert_same(resumed, whole, exactly=True)
    for path in (fulmen.Run("runs/a").checkpoints[-1], Path("runs/a/model.safetensors")):
        names = saved_names(path)
        assert not names & FROZEN and "net.0.1.running_mean" in names and not any("net/0/0" in n for n in names)
    dtype = whole["1.0.bias"].dtype
    assert_same(fulmen.Run("runs/a").load_into(partly_frozen().to(dtype)).net, whole, exactly=True)


def test_the_first_save_says_so_and_other_values_are_refused(said):
    result = fit(given=partly_frozen(), save_frozen=False)
    assert sum("leave out 6 frozen tensors with 48 parameters" in text for text in said["INFO"]) == 1
    loads = [
        lambda other: fit(given=other, save_frozen=False, max_epochs=3),
        lambda other: fit(given=other, save_frozen=False),
        lambda other: fit("child", other, branch_from="runs/a", max_epochs=3),
        fulmen.Run("runs/a").load_into,
        *(
            lambda other, path=path: fulmen.Module.load_from_checkpoint(path, forward=classify, net=other.net)
            for path in (result.last_path, "runs/a", "runs/a/model.safetensors")
        ),
    ]
    for load in loads:
        with pytest.raises(ValueError, match=r"(other values for |initial weights differ \()net\.0\.0\.weight"):
            load(partly_frozen(seed=1))
    for load in loads[1:]:
        load(partly_frozen())


def test_whatever_has_changed_is_saved():
    given = partly_frozen()
    base = given.net[0]
    # The last layer is the one to train: a bias before a batch norm has no gradient but for rounding.
    changes = [At(1, lambda: base[2].requires_grad_(True)), At(3, lambda: base[2].requires_grad_(False))]
    changes.append(At(7, lambda: base[0].bias.data.add_(1e-6)))
    for epochs in (2, 3):  # The second call has the same module, whose changed values are no start.
        result = fit(given=given, save_frozen=False, callbacks=changes, max_epochs=epochs)
        assert saved_names(result.last_path) & FROZEN == {"net.0.2.weight", "net.0.2.bias", "net.0.0.bias"}
    assert_same(fulmen.Run("runs/a").load_into(partly_frozen()), given, exactly=True)


@pytest.mark.parametrize("stop", [None, 17])
def test_the_best_weights_come_back_whole_although_a_layer_was_unfrozen_later(stop, said):
    def forward(self, batch, stage):
        return classify(self, batch, stage) | {"log": {"age": float(self.global_step)}}

    def run(*more):
        given, callbacks = partly_frozen(forward=forward), [cb.Unfreeze(r"net\.0", step=7), *more]
        fit(given=given, save_frozen=False, callbacks=callbacks, monitor="val_age", mode="min", max_epochs=4)
        return given

    if stop:
        with pytest.raises(InterruptedError):
            run(At(stop, crash))
    assert torch.equal(run().net[0][0].weight, partly_frozen().net[0][0].weight) and not said["WARNING"]


def test_a_fingerprint_sees_one_bit_and_two_values_that_change_places():
    values = torch.randn(3_000_000)
    flipped, swapped = values.clone(), values.clone()
    flipped.view(torch.int32)[2_500_000] ^= 1
    swapped[[5, 2**20 + 5]] = values[[2**20 + 5, 5]]
    assert len({fingerprint(one) for one in (values, values.clone(), flipped, swapped, values.view(3, -1))}) == 4

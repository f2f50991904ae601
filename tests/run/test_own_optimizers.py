"""New settings reach the optimizers that `configure_optimizers` builds, at a resume and in a branch."""

import pytest
import torch
from torch.optim import lr_scheduler as lrs

import fulmen
from tests.helpers import Plain, Rates, assert_same, classify, mlp, trainer
from tests.run.sweeps import At, crash, data, fit, fit_with_crashes, last_weights


class Own(Plain):
    def __init__(self, kind, lr=0.1, gamma=0.9, momentum=0.9):
        super().__init__()
        self.settings, self.automatic_optimization = (kind, lr, gamma, momentum), kind != "manual"
        self.settings = lambda settings=self.settings: settings  # So that it is no part of the recipe.

    def training_step(self, batch):
        loss = classify(self, batch, "fit")["loss"]
        self.log("flat", 1.0)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()
        self.lr_schedulers().step()
        return None

    def configure_optimizers(self):
        kind, lr, gamma, momentum = self.settings()
        optimizer = torch.optim.SGD(self.parameters(), lr=lr, momentum=momentum)
        if kind == "constant":
            return optimizer
        if kind == "plateau":
            scheduler = lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "flat"}]
        interval = "step" if kind == "step" else "epoch"
        return [optimizer], [{"scheduler": lrs.ExponentialLR(optimizer, gamma), "interval": interval}]

    def lr_scheduler_step(self, scheduler, metric):
        kind, lr, gamma, _ = self.settings()
        if kind == "by the counter":
            scheduler.optimizer.param_groups[0]["lr"] = lr * gamma ** (self.current_epoch + 1)
        else:
            super().lr_scheduler_step(scheduler, metric)


SHARES = {  # Of the first rate, at a step, with a gamma of 0.8.
    "constant": lambda step: 1,
    "step": lambda step: 0.8**step,
    "manual": lambda step: 0.8**step,
    "epoch": lambda step: 0.8 ** (step // 5),
    "by the counter": lambda step: 0.8 ** (step // 5),
    "plateau": lambda step: 0.5 ** (step // 5 - 1),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", SHARES)
def test_a_resume_takes_the_new_settings(kind, said):
    with pytest.raises(InterruptedError):
        fit(given=Own(kind), max_epochs=4, save_every=1, callbacks=At(12, crash))
    rates = Rates()
    result = fit(given=Own(kind, 0.05, 0.8, 0.5), max_epochs=4, resume_hparams="config", callbacks=rates)
    assert rates.seen[0] == pytest.approx([0.05 * SHARES[kind](step) for step in range(12, 20)])
    assert result.trainer.optimizers[0].param_groups[0]["momentum"] == 0.5
    assert not any("reach" in text for text in said["WARNING"])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", SHARES)
def test_the_same_settings_resume_to_the_bit(kind):
    options = {"max_epochs": 4, "resume_hparams": "config"}
    _, whole = fit_with_crashes("whole", lambda: {"given": Own(kind)}, **options)
    _, broken = fit_with_crashes("broken", lambda: {"given": Own(kind)}, 5, 12, **options)
    assert_same(last_weights(broken), last_weights(whole), exactly=True)


@pytest.mark.parametrize("is_of_lightning", [False, True])
def test_a_branch_has_its_schedule_as_if_from_the_start(is_of_lightning):
    if is_of_lightning:
        (stock := trainer(max_epochs=1)).fit(Own("epoch"), torch.utils.data.DataLoader(data().datasets["train"], 4))
        stock.save_checkpoint(parent := "parent.ckpt")
    else:
        parent = fit("parent", Own("epoch"), max_epochs=1).last_path
    rates = Rates()
    fit("branch", Own("step", 0.05, 0.8), branch_from=parent, callbacks=rates)
    assert rates.seen[0] == pytest.approx([0.05 * 0.8**step for step in range(5, 10)])


def test_a_module_of_fulmen_with_its_own_optimizer_takes_them_too():
    class Built(fulmen.Module):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=rate)
            return [optimizer], [{"scheduler": lrs.ExponentialLR(optimizer, 0.8), "interval": "step"}]

    rate, rates = 0.1, Rates()
    fit(given=Built(forward=classify, net=mlp()), max_steps=3)
    rate = 0.05
    fit(given=Built(forward=classify, net=mlp()), max_steps=5, resume_hparams="config", callbacks=rates)
    assert rates.seen[0] == pytest.approx([0.05 * 0.8**3, 0.05 * 0.8**4])

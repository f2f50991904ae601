"""Patience that runs out before `min_epochs` or `min_steps` stops a run only if the score stays flat."""

import pytest
import torch

from fulmen import callbacks as cb
from tests.helpers import classifier, classify, sgd
from tests.run.sweeps import fit_with_crashes

RECOVERS = [3.0, 4.0, 4.0, 2.0, 1.0, 5.0, 5.0, 5.0]
FLAT = [3.0] + [4.0] * 7


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("crashes", [(), (12, 17)])
@pytest.mark.parametrize("by", ["patience", "listener"])
@pytest.mark.parametrize(
    ("scores", "minimum", "steps"),
    [
        (RECOVERS, {"min_epochs": 4}, {"patience": 30, "listener": 30}),
        (RECOVERS, {"min_steps": 20}, {"patience": 30, "listener": 30}),
        (FLAT, {"min_epochs": 4}, {"patience": 20, "listener": 20}),
        (FLAT, {"min_steps": 18}, {"patience": 18, "listener": 20}),
    ],
)
def test_the_run_stops_when_both_allow_it(scores, minimum, steps, by, crashes):
    def forward(self, batch, stage):
        return classify(self, batch, stage) if stage == "fit" else {"loss": torch.tensor(scores[self.current_epoch])}

    def arguments():
        own = {"monitor": "val_loss", "patience": 1}
        listeners = {"callbacks": [cb.Listeners([cb.MetricListener("val_loss", patience=1)])]}
        return {"given": classifier(forward=forward, optim=sgd()), **(own if by == "patience" else listeners)}

    _, result = fit_with_crashes("run", arguments, *crashes, max_epochs=8, **minimum)
    assert result.trainer.global_step == steps[by]
    assert result.stop_reason == ("early_stopping" if by == "patience" else "callback")

import os
from pathlib import Path

import pytest
from lightning.pytorch.loggers import MLFlowLogger

from tests.run.sweeps import fit, module


@pytest.mark.slow
def test_a_run_resumes_with_changed_parameters():
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
    run_id = None
    for epochs in (1, 2):
        logger = MLFlowLogger(tracking_uri=Path("mlruns").resolve().as_uri(), run_id=run_id)
        config = {"limits": {"max_epochs": epochs}, "width": 6}
        fit(given=module(hparams={"workers": epochs}), config=config, max_epochs=epochs, logger=logger)
        run_id = logger.run_id
    found = logger.experiment.get_run(run_id).data
    assert {"limits/max_epochs": "1", "workers": "1", "width": "6"}.items() <= found.params.items()
    changed = {name: value for name, value in found.tags.items() if name.startswith("now/")}
    assert changed == {"now/limits/max_epochs": "2", "now/workers": "2"}
    assert [point.step for point in logger.experiment.get_metric_history(run_id, "val_loss")] == [4, 9]

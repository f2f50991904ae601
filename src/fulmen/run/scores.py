"""This file keeps the scores of `trainer.test` with the run whose final weights they belong to."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from fulmen._support.sharding import local_part
from fulmen.checkpoint.weights import own_parameters
from fulmen.run import mirror, reports, status_file
from fulmen.run.parts import RunParts
from fulmen.run_folder.status import written_status
from fulmen.run_folder.storage import Storage


def test_and_store(parts: RunParts, model: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `Trainer.test`. The scores of any other weights are only returned.

    A score gets the prefix "test_" where the run has a value of its name already.
    """
    trainer, folder = parts
    results = Trainer.test(trainer, model, *args, **kwargs)
    status = written_status(Storage(folder.path)) if trainer.is_global_zero and not folder.is_trial else None
    if status and status.state == "finished" and status.id == folder.record.id and _has_tested_final_weights(parts):
        scores = {name: float(value) for result in results for name, value in result.items()}
        status.test |= {f"test_{name}" if name in (status.final or ()) else name: one for name, one in scores.items()}
        status_file.write(folder.path, status)
        reports.add_test_scores(folder.path, status.test)
        if folder.options.mirror:
            with mirror.mirroring(Storage(folder.options.mirror), folder.path, lambda: False, folder.record.damaged):
                pass  # It copies once at its end.
    return results


def sums_of(module: nn.Module) -> list[float]:
    """Return numbers that change with any of this rank's parameters, however slightly."""
    parts = [local_part(one).detach() for one in own_parameters(module) if not nn.parameter.is_lazy(one)]
    plain = [one for one in parts if type(one) is Tensor and one.layout == torch.strided and not one.is_meta]
    return [
        float(one.cpu().sum(dtype=torch.float64).nan_to_num())
        for one in plain
        if one.is_floating_point() and one.itemsize > 1
    ]


def _has_tested_final_weights(parts: RunParts) -> bool:
    trainer, folder = parts
    if trainer.ckpt_path and (name := folder.record.final_name() or next(reversed(folder.record.kept), None)):
        return Path(trainer.ckpt_path).resolve() == (folder.options.checkpoints / name).resolve()
    return folder.final_sums == sums_of(trainer.lightning_module)

"""Keeps the scores of `trainer.test` with the run whose final weights they belong to."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from fulmen.run import mirror, reports, status_file
from fulmen.run.evidence.sketch import are_close
from fulmen.run.evidence.weights import sketch_of
from fulmen.run.parts import RunParts
from fulmen.run_folder.status import written_status
from fulmen.run_folder.storage import Storage


def test_and_store(parts: RunParts, model: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `Trainer.test`. The scores of any other weights are only returned."""
    trainer, folder = parts
    results = Trainer.test(trainer, model, *args, **kwargs)
    status = written_status(Storage(folder.path)) if trainer.is_global_zero and not folder.is_trial else None
    if status and status.state == "finished" and status.id == folder.record.id and _has_tested_final_weights(parts):
        status.test |= {name: float(value) for result in results for name, value in result.items()}
        status_file.write(folder.path, status)
        reports.add_test_scores(folder.path, status.test)
        if folder.options.mirror:
            with mirror.mirroring(Storage(folder.options.mirror), folder.path, lambda: False):
                pass  # It copies once at its end.
    return results


def _has_tested_final_weights(parts: RunParts) -> bool:
    trainer, folder = parts
    if trainer.ckpt_path and (name := folder.record.final_name() or next(reversed(folder.record.kept), None)):
        return Path(trainer.ckpt_path).resolve() == (folder.options.checkpoints / name).resolve()
    return folder.final_sketch is not None and are_close(folder.final_sketch, sketch_of(trainer.lightning_module))

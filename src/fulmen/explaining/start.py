"""This file finds the place from which an update of a run can be reached again."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule

from fulmen.checkpoint import folder, names
from fulmen.engine.examiner import Examiner
from fulmen.run.evidence.sketch import are_close
from fulmen.run.evidence.weights import Draws, WeightEvidence
from fulmen.run_folder.record import Record


class Start(NamedTuple):
    """`Start` says where a replay begins."""

    checkpoint: Path | None  # None stands for the run's beginning.
    step: int
    record: Record  # That of the checkpoint, or else of the run's oldest.
    is_parents: bool = False  # Whether the checkpoint is the one that the run has branched from.


def find_start(run_dir: Path, step: int, described: dict[str, Any]) -> Start:
    """Return the newest checkpoint before this step, or else the beginning. `described` is from config.yaml."""
    saved, parent = names.oldest_first(run_dir / "checkpoints"), described.get("parent")
    for path in reversed(saved):
        if (at := names.order_of(path.name)[0]) <= step and (checkpoint := folder.read_if_whole(path)):
            return Start(path, at, Record.of(checkpoint))
    whole = next(filter(None, map(folder.read_if_whole, saved)), None)
    record = Record.of(whole) if whole else Record(seed=described["seed"])
    if not parent:
        if whole and not record.evidence:
            raise cannot_reach(run_dir, step, "the run has not noted its initial weights")
        return Start(None, 0, record)
    if step < parent["step"]:
        raise ValueError(
            f"step: {step} lies before step {parent['step']}, at which this run branched from "
            f"{parent['checkpoint']}. Explain it in that run."
        )
    if not Path(parent["checkpoint"]).exists():
        raise cannot_reach(run_dir, step, f"the checkpoint that it branched from, {parent['checkpoint']}, is gone")
    return Start(Path(parent["checkpoint"]), parent["step"], record, is_parents=True)


def set_modes(module: LightningModule, record: Record) -> None:
    """Give a module that has been put in eval mode since the run the modes that it was built with."""
    if not module.training:
        in_eval_mode = json.loads(record.evidence).get("in_eval_mode", ()) if record.evidence else ()
        for name, layer in module.named_modules():
            layer.training = name not in in_eval_mode


def cannot_reach(run_dir: Path, step: int, reason: str) -> ValueError:
    saved = names.oldest_first(run_dir / "checkpoints")
    earliest = f"The earliest step that can be explained is {names.order_of(saved[0].name)[0]}. " if saved else ""
    return ValueError(
        f"step: {run_dir} has no checkpoint before step {step}, and {reason}. {earliest}To reach any step, seed the "
        "script before it builds the module and pass a newly built one, or train with keep_last=None."
    )


class InitialWeights(Examiner):
    """`InitialWeights` refuses a module that has not been built with the weights that the run began with."""

    def __init__(self, module: LightningModule, record: Record, refusal: ValueError) -> None:
        self._module, self._refusal, self._seen = module, refusal, WeightEvidence(Draws.now())
        self._saved = json.loads(record.evidence)["weights"]["tensors"] if record.evidence else {}

    def see_weights(self, *, is_last_look: bool) -> None:
        self._seen.look_at(self._module)
        if is_last_look:
            found = self._seen.describe()["tensors"]
            if any(not are_close(found[name][0], self._saved[name][0]) for name in found.keys() & self._saved.keys()):
                raise self._refusal

    def see_first_update(self, recorded: tuple[float, float], again: tuple[float, float]) -> None:
        """Compare the first loss and gradient norm, for a run that has saved nothing else to go by."""
        pairs = zip(recorded, again, strict=True)
        if not self._saved and not all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs if math.isfinite(pair[0])):
            raise self._refusal

"""This file finds out what a stretch of a run runs on: versions, devices and the script's commit."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

_PACKAGES = ("fulmen", "torch", "lightning", "torchmetrics", "numpy", "transformers", "peft", "datasets")


def provenance_of(trainer: Trainer) -> dict[str, Any]:
    versions = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _PACKAGES if name in sys.modules}
    device = trainer.strategy.root_device
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"
    return {
        "versions": {"python": platform.python_version(), **versions},
        "devices": {"kind": kind, "count": trainer.world_size, "nodes": trainer.num_nodes},
        "git": _commit_of_script(),
    }


def _commit_of_script() -> dict[str, Any] | None:
    """Return the git commit of the script's folder, or of a notebook's working folder.

    It is dirty if a tracked file has changed, or if the script is not tracked.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own = script and "site-packages" not in Path(script).parts  # A launcher such as pytest lives there.
    folder = Path(script).resolve().parent if script and is_own else Path.cwd()

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=20).stdout

    try:
        commit, changes = git("rev-parse", "HEAD").strip(), git("status", "--porcelain", "--untracked-files=no")
        is_tracked = not (script and is_own) or git("ls-files", "--", Path(script).resolve().name)
    except (OSError, UnicodeError, subprocess.SubprocessError):
        return None
    return {"commit": commit, "dirty": bool(changes or not is_tracked)}

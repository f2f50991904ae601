"""What `fulmen.fit` adds to a run."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fulmen._support import messages
from fulmen.checkpoint.frozen import FrozenParameters


@dataclasses.dataclass
class RunSettings:
    """The defaults are the stock Trainer's."""

    run_dir: Path | None = None
    keep_config: bool = False  # resume_hparams="config"
    report_change: Callable[[str], None] = messages.warn  # For what differs from the checkpoint's run.
    before_load: Callable[[dict[str, Any]], object] = len  # It may change the checkpoint.
    validate_every: int | None = None
    frozen: FrozenParameters | None = None  # save_frozen=False
    sync_payload: Callable[[], object] = tuple  # Gives what this rank tells the others at each update.

"""This file holds what all parts of the engine share during one call of `fit`, `validate`, `test` or `predict`."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fulmen._support import messages
from fulmen._support.ranks import Ranks
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.frozen import FrozenParameters
from fulmen.engine.adapters.base import Adapter
from fulmen.engine.batch import Batch
from fulmen.engine.checkpointer import Checkpointer, Requests, StockCheckpointer
from fulmen.engine.examiner import Examiner
from fulmen.engine.forward.runner import ForwardRunner
from fulmen.engine.journal import Journal
from fulmen.engine.logging.callback_log import CallbackLog
from fulmen.engine.logging.user_log import UserLog
from fulmen.engine.parallel.base import Reducer, has_collective_layers
from fulmen.engine.transfer import Transfer
from fulmen.engine.validation_traces import ValidationTraces
from fulmen.engine.wide_buffers import WideBuffers


@dataclasses.dataclass
class RunSettings:
    """`RunSettings` holds what `fulmen.fit` adds to a run. The defaults are the stock Trainer's."""

    run_dir: Path | None = None
    seed: int | None = None  # None: a checkpoint's, or else torch's current one.
    is_branch: bool = False  # The checkpoint is another run's.
    goes_on_anyway: bool = False  # on_change="warn"
    is_diagnosis: bool = False  # The run is `check`'s or `explain`'s, which themselves say if a resume differs.
    keep_config: bool = False  # resume_hparams="config"
    report_change: Callable[[str], None] = messages.warn  # It is told what differs from the checkpoint's run.
    edit_checkpoint: Callable[[dict[str, Any]], None] | None = None  # It is called before a checkpoint is loaded.
    prepare_loaders: Callable[[list[Any]], None] | None = None  # It gets each new set of training loaders.
    prepare_validation_loaders: Callable[[list[Any]], None] | None = None  # It gets them before each validation.
    owes_end_hooks: bool = False  # The run is finished, but was stopped before `on_train_end`.
    validate_every: int | None = None
    micro_batch_size: int | str | None = None  # These two serve where the module has none of its own.
    on_nonfinite: str | None = None
    frozen: FrozenParameters | None = None  # save_frozen=False
    has_all_ranks_batches: bool = False  # The loader gives each rank's batch of another run as one pass.


class TrainerRun:
    """`TrainerRun` holds the ranks, the logs, the current batch, and one forward runner for each stage."""

    def __init__(self, adapter: Adapter, transfer: Transfer, ranks: Ranks, data_rank: int = 0) -> None:
        self.adapter, self.module, self.transfer, self.ranks = adapter, adapter.module, transfer, ranks
        self.data_rank = data_rank  # Ranks that have the same samples, as under tensor parallelism, share one.
        self.settings = RunSettings()
        self.user_log, self.callback_log = UserLog(), CallbackLog()
        self.requests = Requests(ranks)
        self.checkpointer: Checkpointer = StockCheckpointer(self.module, self.requests)
        self.examiner = Examiner()
        self.journal = Journal()
        self.batch: Batch | None = None  # The one whose step or hooks are running.
        self.until_evaluation_ends = contextlib.ExitStack()
        self.wide_buffers = WideBuffers()
        self.validation_traces: ValidationTraces | None = None  # In a fit.
        self.reducer: Reducer | None = None  # The same.
        self.set_by_load_hook: set[str] = set()  # The attributes that the module's `on_load_checkpoint` has set.
        self.runners: dict[str, ForwardRunner] = {}

    @property
    def micro_batch_size(self) -> int | str | None:
        return self.adapter.settings.get("micro_batch_size") or self.settings.micro_batch_size

    @property
    def on_nonfinite(self) -> str:
        return self.adapter.settings.get("on_nonfinite") or self.settings.on_nonfinite or "skip"

    def end_evaluation(self) -> None:
        """Undo what was set for the evaluation, such as averaged weights. This comes before any end hook."""
        self.until_evaluation_ends.close()
        self.batch = None

    def runner(self, stage: str) -> ForwardRunner:
        if stage not in self.runners:
            module, setting = self.module, self.micro_batch_size
            # SyncBatchNorm does not communicate in eval mode.
            communicates = (
                has_collective_layers(module) if stage == "fit" else any(map(is_sharded, module.parameters()))
            )
            lockstep = self.ranks if self.ranks.size > 1 and communicates else None
            if lockstep and setting == "auto":
                raise ValueError(
                    "micro_batch_size: 'auto' cannot work where layers talk across ranks (FSDP2, SyncBatchNorm): "
                    "one rank would start again while the others wait for it. Give an int."
                )
            of_training = self.runners["fit"].counter if "fit" in self.runners else None
            self.runners[stage] = ForwardRunner(self.adapter, stage, setting, self.user_log, lockstep, of_training)
            self.runners[stage].before_second_try = self.wide_buffers.give_up
        return self.runners[stage]

"""The base of a callback that trains a network of its own."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from fulmen._support import rng
from fulmen._support.batch import size_of
from fulmen._support.memory import is_out_of_memory
from fulmen.callbacks._shared.reader import Reader
from fulmen.callbacks._shared.scoring import ScoringCallback
from fulmen.callbacks._shared.timing import is_logging_step
from fulmen.engine.companion import Companion
from fulmen.engine.engine import require_engine, running_engine
from fulmen.engine.recording.means import Means
from fulmen.engine.state import Outcome, read_state, without_graph
from fulmen.engine.wiring.driver import is_real_validation, validation_counts
from fulmen.optim.spec import parse_optim


class TrainableCallback(ScoringCallback):
    """Owns a network and its optimizer. A subclass defines `forward`; the model never notices either.

    Args:
        name: Its key in `callbacks_modules` and `callbacks_metrics`, and part of all that it logs.
        network: Trained in place, on the module's windows and over all ranks.
        optim: An optimizer form or one entry, as for a Module.
        metrics: torchmetrics for validation and testing, or a dict of them by stage.
    """

    def __init__(self, name: str, network: nn.Module, *, optim: Any = "AdamW", metrics: Any = None) -> None:
        super().__init__(name, metrics)
        if not isinstance(network, nn.Module):
            raise ValueError(f"{self}: expected a torch.nn.Module to train, got {type(network).__name__}.")
        if any(map(nn.parameter.is_lazy, network.parameters())):
            raise ValueError(f"{self}: a lazy layer has no shape for an optimizer yet. Give its input size.")
        entries = parse_optim(optim, f"{self}.optim")
        if len(entries) != 1:
            raise ValueError(f"{self}.optim: expected one optimizer, got {len(entries)}.")
        self.network = network
        self._entry = dataclasses.replace(entries[0], name=name)
        self._companion: Companion | None = None
        self._saved: dict[str, Any] | None = None

    def forward(self, read: Reader, stage: str) -> Mapping[str, Any] | None:
        """What a Module's forward returns, with one loss; or None to pass over the batch.

        `read(key)` gives a detached value from the module's state, or else from a mapping batch.
        """
        raise NotImplementedError

    def outcome_of(self, module: LightningModule, read: Reader, stage: str) -> Outcome | None:
        seed = rng.derive_seed(self.name, stage, module.global_rank, module.trainer.fit_loop.total_batch_idx)
        try:
            with rng.torch_apart(seed, module.device):
                returned = self.forward(read, stage)
        except (RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            raise read.error(f"its forward failed in stage {stage!r}: {error}.") from error
        if returned is None:
            return None
        size = size_of(dict(returned)) or size_of(read.batch) if isinstance(returned, Mapping) else None
        outcome = read_state(returned, size, optimizers=[self.name] if stage == "fit" else None)
        loss = next(iter(outcome.losses.values()), None)
        log = {f"{self.name}_{key}": value for key, value in {**outcome.state.get("log", {}), "loss": loss}.items()}
        if self._companion and stage == "fit" and loss is not None:
            self._companion.learn_from(loss, outcome.num_items)
        return without_graph(Outcome({**outcome.state, "log": log}, {}, outcome.num_items))

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        super().setup(trainer, module, stage)
        if set(self.network.parameters()) & set(module.parameters(with_callbacks=False)):
            raise ValueError(f"{self}: its network shares parameters with the module. Give it a copy.deepcopy.")
        for tensor in _tensors_of(self.network):
            if tensor.is_cpu and tensor.is_shared():  # `ddp_spawn` gives all ranks the same memory.
                tensor.data = tensor.data.clone()
        module.callbacks_modules.claim(self.name, self.network)
        if stage == "fit":
            self._companion = self._saved = None
            del module.callbacks_modules[self.name]  # Until DDP or FSDP2 has wrapped the module.

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        module.callbacks_modules.claim(self.name, self.network)
        trainer.precision_plugin.convert_module(self.network).to(module.device)
        require_engine(module).ranks.copy_from_first(_tensors_of(self.network))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        engine, training = running_engine(module)
        if any(slot.name == self.name for slot in training.slots):
            raise ValueError(f"{self}: an optimizer of the module has that name, and logs under it. Choose another.")
        self._companion = Companion(self.network, self._entry, engine, training)
        self._companion.begin(self._saved)
        self._saved = None
        self.network.train()

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._companion is not None
        self._companion.log.epoch = Means()
        if metrics := self.metrics.of("fit"):
            metrics.reset()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, state: Any, batch: Any, *_: Any) -> None:
        companion, read = self._companion, self.reader(module, state, batch)
        assert companion is not None
        if read and (outcome := self.outcome_of(module, read, "fit")):
            companion.log.update.record(outcome, "train")
            if metrics := self.metrics.of("fit"):
                metrics.note_counts()
                metrics.update_from(outcome)
        companion.end_batch()
        if is_logging_step(companion.training):
            companion.log.write_row(companion.engine.ranks.exchange(companion.log.row.on_host()))

    def begin_evaluation(self, module: LightningModule, stage: str) -> None:
        super().begin_evaluation(module, stage)
        engine = require_engine(module)
        engine.ranks.copy_from_first(self.network.buffers())
        if self._companion and is_real_validation(module.trainer):
            self._companion.log.show_epoch_so_far(self.metrics.of("fit"))
            engine.moments.begin_validation(module.trainer)  # Or those values would pass for validation's.

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._companion and validation_counts(trainer, module):
            self._companion.schedules.report_to_plateaus(require_engine(module).moments.is_read_after_validation)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        engine, companion = require_engine(module), self._companion
        if companion and engine.position:
            companion.log.end_epoch(self.metrics.of("fit"))
        if companion and engine.position and engine.position.epoch_is_closed:
            companion.schedules.report_to_plateaus(
                functools.partial(engine.moments.is_read_after_epoch, trainer=trainer)
            )

    def state_dict(self) -> dict[str, Any]:
        return self._companion.state_dict() if self._companion else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


def _tensors_of(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]

"""This file holds the base of a callback that trains a network of its own."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from fulmen._support import rng
from fulmen._support.batch import size_of
from fulmen._support.memory import is_out_of_memory
from fulmen._support.ranks import Ranks
from fulmen.callbacks._shared.reader import Reader
from fulmen.callbacks._shared.scoring import ScoringCallback
from fulmen.checkpoint.weights import own_parameters
from fulmen.engine.callback import Context
from fulmen.engine.callback_loop import CallbackLoop
from fulmen.engine.forward.output import StepOutput, read_output, without_graph
from fulmen.optim.spec import parse_optim


class TrainableCallback(ScoringCallback):
    """`TrainableCallback` owns a network and its optimizer.

    A subclass defines `forward`; the model never notices either.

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
        self._loop: CallbackLoop | None = None

    def forward(self, read: Reader, stage: str) -> Mapping[str, Any] | None:
        """Return what a Module's forward would, with one loss, or None to pass over the batch.

        Args:
            read: `read(key)` gives a detached copy from the module's state, or else from a mapping batch.
            stage: "fit", "validate" or "test".
        """
        raise NotImplementedError

    def output_of(self, module: LightningModule, read: Reader, stage: str) -> StepOutput | None:
        place = module.trainer.fit_loop.total_batch_idx if stage == "fit" else 0  # Every evaluation draws the same.
        rng.seed_on(module.device, rng.derive_seed(self.name, stage, read.part, place))
        try:
            returned = self.forward(read, stage)
        except (RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            raise read.error(f"its forward failed in stage {stage!r}: {str(error).rstrip('.')}.") from error
        if returned is None:
            return None
        size = size_of(dict(returned)) or size_of(read.batch) if isinstance(returned, Mapping) else None
        count = self._loop.unread_count(returned) if stage == "fit" and self._loop else None
        returned = returned if count is None else {**returned, "num_items": None}
        output = read_output(returned, size, optimizers=[self.name] if stage == "fit" else None)
        if output.global_loss:
            raise ValueError(f"{self}: a callback's forward cannot return a GlobalLoss. Return a mean over its batch.")
        if output.losses:  # It has one, named or not.
            output = StepOutput(
                output.state, {None: next(iter(output.losses.values()))}, output.num_items, items_on_device=count
            )
        return output if stage == "fit" else without_graph(output)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        owner = Context(module)
        if set(self.network.parameters()) & set(own_parameters(module)):
            raise ValueError(f"{self}: its network shares parameters with the module. Give it a copy.deepcopy.")
        for tensor in _tensors_of(self.network):
            if tensor.is_cpu and tensor.is_shared():  # `ddp_spawn` gives all ranks the same memory.
                tensor.data = tensor.data.clone()
        owner.callbacks_modules.claim(self.name, self.network)
        if stage == "fit":
            self._loop = None
            del owner.callbacks_modules[self.name]  # Until DDP or FSDP2 has wrapped the module.

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        Context(module).callbacks_modules.claim(self.name, self.network)
        trainer.precision_plugin.convert_module(self.network).to(module.device)
        Ranks(trainer.world_size).copy_from_first(_tensors_of(self.network))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.name in Context(module).optimizers:
            raise ValueError(f"{self}: an optimizer of the module has that name, and logs under it. Choose another.")
        self._loop = CallbackLoop(module, self.network, self._entry, self.metrics.of("fit"))
        self.network.train()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, state: object, batch: object, *_: object
    ) -> None:
        assert self._loop is not None

        def forward(read: Reader | None) -> StepOutput | None:
            return self.output_of(module, read, "fit") if read else None

        readers = self.readers(module, state, batch)
        self._loop.train_on([(read.part if read else None, functools.partial(forward, read)) for read in readers])

    def begin_evaluation(self, module: LightningModule, stage: str) -> None:
        super().begin_evaluation(module, stage)
        Ranks(module.trainer.world_size).copy_from_first(self.network.buffers())


def _tensors_of(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]

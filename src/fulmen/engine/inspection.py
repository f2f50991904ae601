"""This file finds mistakes in a module that would train on in silence. Each finding names a cause and its fix."""

import math
from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fulmen._support import lightning, messages, rng
from fulmen._support.compare import digest
from fulmen._support.config import limit
from fulmen._support.names import listing, uncompiled
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.data.batch_loader import BatchLoader
from fulmen.engine.forward.pass_buffers import is_statistic
from fulmen.engine.optimization.gradients import sparse_weights
from fulmen.engine.optimization.guard import running_statistics
from fulmen.engine.optimization.optimizer import ManagedOptimizer
from fulmen.engine.parallel.passes import PassPlan
from fulmen.engine.trainer_run import TrainerRun

_BATCHES_TO_WATCH = 20
_UPDATES_TO_COMPARE = (1, 2, 8, 32)
_TAKE_SPARSE_GRADIENTS = (torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad)


class Inspector:
    """`Inspector` looks for mistakes once when training starts, and cheaply at each epoch's first batch."""

    def __init__(self, run: TrainerRun, optimizers: Sequence[ManagedOptimizer], unowned: Sequence[Tensor]) -> None:
        self.run, self.module, self.ranks = run, run.module, run.ranks
        self.optimizers = optimizers
        self.unowned = unowned
        self._is_first_batch = self._is_new_epoch = False
        self._may_end_apart = False
        self._updates = 0
        self._in_eval_mode: dict[str, list[Tensor]] = {}
        self._batches_to_watch = 0
        self._suspects: dict[Tensor, str] = {}  # Parameters that must get no gradient, each with the reason.

    def at_start(self) -> None:
        """Refuse loaders whose lengths differ between the ranks. All ranks must call this."""
        self._is_first_batch = self._is_new_epoch = True
        trainer = self.module.trainer
        lengths = self.ranks.exchange(trainer.num_training_batches)
        is_ours = isinstance(trainer.train_dataloader, BatchLoader)
        self._may_end_apart = len(lengths) > 1 and math.isinf(max(lengths)) and not is_ours
        highest_frequency = max((managed.frequency for managed in self.optimizers), default=1)
        most_batches = limit(trainer.max_steps) * trainer.accumulate_grad_batches * highest_frequency
        if len(set(lengths)) > 1 and most_batches >= min(lengths):
            raise ValueError(
                f"train: the ranks' loaders have {listing(lengths)} batches, so some would wait for ever. Give all the "
                f"same number, as fulmen.DataModule does, or pass limit_train_batches={min(lengths)}."
            )

    def begin_epoch(self) -> None:
        self._is_new_epoch = True
        self.ranks.be_wary()

    def before_batch(self) -> None:
        """Check the ranks' streams, and at an epoch's first batch the parameters.

        Call it after every hook that could still put things right.
        """
        if self._may_end_apart and len(set(self.ranks.exchange(self.module.trainer.is_last_batch))) > 1:
            raise ValueError(
                "train: one rank's stream ends before the others', which would wait for ever. Pass an int as "
                "limit_train_batches, or use fulmen.DataModule."
            )
        if not self._is_new_epoch:
            return
        self._suspects = _late_parameters(self.module, self.optimizers, self.unowned)
        if not str(self.module.trainer.precision).endswith("16-true"):
            self._suspects |= _low_precision_parameters(self.optimizers)
        if self._is_first_batch and self.optimizers:
            self._in_eval_mode, self._batches_to_watch = _trainable_in_eval_mode(self.module), _BATCHES_TO_WATCH
            self._tell_limits()
        self._is_first_batch = self._is_new_epoch = False

    def after_backward(self) -> None:
        """Refuse parameters that have a gradient and would not be trained rightly. Without one they do no harm."""
        if self._suspects:
            found = next((problem for one, problem in self._suspects.items() if one.grad is not None), None)
            if found := next(filter(None, self.ranks.exchange(found)), None):
                raise ValueError(found)
        if not (self._in_eval_mode and self._batches_to_watch):
            return
        self._batches_to_watch -= 1
        for name, parameters in self._in_eval_mode.items():
            if any(parameter.grad is not None for parameter in parameters):
                messages.advise(
                    f"{name} is trained in eval mode, so its dropout and gradient checkpointing are off. Call "
                    f"{name}.train() before fit."
                )

    def _tell_limits(self) -> None:
        """Say which limits of fulmen's promises apply to this run. They are no mistakes, so these are no warnings."""
        module, trainer = self.module, self.module.trainer
        kinds = {type(layer) for layer in _own_layers(module) if "BatchNorm" in type(layer).__name__ and layer.training}
        is_split = trainer.accumulate_grad_batches > 1 or isinstance(self.run.micro_batch_size, int)
        has_ranks = self.ranks.size > 1 and kinds != {nn.SyncBatchNorm} and not PassPlan.of(trainer)
        if kinds and (is_split or has_ranks):
            messages.info(
                "BatchNorm sees each part of an update alone, so the split matters. fulmen.check measures it."
            )
        if trainer.ckpt_path and module.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
            messages.info("Without deterministic=True, this run matches an unbroken one to rounding, not bit for bit.")
        loader = trainer.train_dataloader
        if trainer.ckpt_path and isinstance(loader, BatchLoader) and not loader.batching.seed_samples:
            messages.info(
                "With seed_samples=False, this run may differ from an unbroken one if the data or collate_fn draws "
                "random numbers."
            )
        if names := [name for name, layer in module.named_modules() if rng.has_hidden_generator(layer)]:
            messages.info(
                f"{listing(names)}: for exact draws, dropout between recurrent layers is seeded at every forward, "
                "which waits for the device. Single layers with nn.Dropout between them need no wait."
            )

    def after_update(self) -> None:
        """After the first few updates, look for buffers that differ between ranks and that DDP is about to overwrite.

        Each rank keeps its own of those that are not persistent. For any other, only the user knows what is meant.
        """
        self._updates += 1
        if self._updates not in _UPDATES_TO_COMPARE:
            return
        strategy = self.module.trainer.strategy
        if not isinstance(wrapper := strategy.model, DistributedDataParallel):
            return
        if lightning.was_given_to_ddp(strategy, "broadcast_buffers") or not wrapper.broadcast_buffers:
            return
        known = {*running_statistics(self.module), *wrapper.parameters_to_ignore}
        buffers = {n: b for n, b in self.module.named_buffers() if n not in known and not is_callback_owned(n)}
        first, *others = self.ranks.all_gather({name: digest(one) for name, one in buffers.items()})
        names = [name for name in first if any(theirs.get(name) != first[name] for theirs in others)]
        layers = {name: self.module.get_submodule(name.rpartition(".")[0]) for name in names}
        own = [name for name in names if name.rpartition(".")[2] in layers[name]._non_persistent_buffers_set]
        wrapper.parameters_to_ignore = {*wrapper.parameters_to_ignore, *own}
        if names := [name for name in names if name not in own and not is_statistic(layers[name], name)]:
            raise ValueError(
                f"Forward gives each rank its own {listing(names)}, and DDP would overwrite them with rank 0's at "
                "every update. To keep each rank's, pass strategy=DDPStrategy(broadcast_buffers=False). If rank 0's "
                "are meant, pass broadcast_buffers=True there."
            )


def _own_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for name, layer in module.named_modules() if not is_callback_owned(name)]


def _trainable_in_eval_mode(module: nn.Module) -> dict[str, list[Tensor]]:
    """Return, by network, the trainable parameters of parts whose dropout or checkpointing eval mode turns off.

    A frozen BatchNorm has neither, so it is not among them.
    """
    found: dict[str, list[Tensor]] = {}
    for name, network in module.named_children():
        parts = [
            part for part in network.modules() if not part.training and any(map(_differs_in_eval_mode, part.modules()))
        ]
        if trainable := {parameter for part in parts for parameter in part.parameters() if parameter.requires_grad}:
            found[name] = list(trainable)
    return {name: parameters for name, parameters in found.items() if not is_callback_owned(name)}


def _differs_in_eval_mode(layer: nn.Module) -> bool:
    if "Dropout" in type(layer).__name__:
        has_dropout = bool(getattr(layer, "p", 0))
    else:
        has_dropout = isinstance(layer, nn.RNNBase) and bool(layer.dropout)
    return not layer.training and (has_dropout or hasattr(layer, "gradient_checkpointing"))


def _low_precision_parameters(optimizers: Sequence[ManagedOptimizer]) -> dict[Tensor, str]:
    """Return the 16-bit parameters whose optimizer is torch's. Another may make up for their rounding."""
    problem = (
        "Parameters in 16 bits would be trained, which rounds small steps away. from_pretrained may load them so. Call "
        ".float() on the trained ones, and pass precision='bf16-mixed'. If 16 bits are meant, pass "
        "precision='bf16-true'."
    )
    return {
        parameter: problem
        for managed in optimizers
        if type(managed.optimizer).__module__.startswith(("torch.", "fulmen."))
        for parameter in managed.parameters
        if parameter.requires_grad and parameter.element_size() < 4
    }


def _late_parameters(
    module: nn.Module, optimizers: Sequence[ManagedOptimizer], known: Sequence[Tensor]
) -> dict[Tensor, str]:
    """Return the parameters that were added after the optimizers were built. `known` ones had none from the start."""
    owned = {id(parameter) for parameter in (*known, *(p for managed in optimizers for p in managed.parameters))}
    return {
        parameter: (
            f"{uncompiled(name)} has joined the module after its optimizers were built, so it would never train. Add "
            "or replace layers in __init__, setup or configure_model, or call requires_grad_(False) on it."
        )
        for name, parameter in module.named_parameters()
        if optimizers and parameter.requires_grad and id(parameter) not in owned
        if not (is_callback_owned(name) or name.startswith("metrics."))
    }


def check_optimizers(trainer: Trainer, module: nn.Module, optimizers: Sequence[ManagedOptimizer]) -> None:
    """Refuse sparse gradients that an optimizer cannot take, and Lightning's finetuning callbacks beside `optim`."""
    uses = [id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False)]
    sparse = {id(weight) for weight in sparse_weights(module) if weight.requires_grad and uses.count(id(weight)) == 1}
    for managed in optimizers:
        kind = type(managed.optimizer)
        is_torchs = kind.__module__.startswith("torch.optim")
        if is_torchs and kind not in _TAKE_SPARSE_GRADIENTS and sparse.intersection(map(id, managed.parameters)):
            raise ValueError(
                f"optim: {kind.__name__} takes no sparse gradients, and an embedding has sparse=True. Turn that off, "
                "or give it an entry of its own: {'optimizer': 'SparseAdam', 'modules': ...}."
            )
    if not any(managed.entry for managed in optimizers):
        return
    for callback in lightning.callbacks_of(trainer):
        problem = (
            f"{type(callback).__name__} adds frozen parameters to the optimizer at a learning rate of their own, and "
            "optim has given them to it already. Use fulmen.callbacks.Unfreeze, with 'lr_scale' in optim's groups."
        )
        if isinstance(callback, BaseFinetuning):
            raise ValueError(problem)

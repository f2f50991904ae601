"""This file handles gradients under DistributedDataParallel: one all-reduce per update, whatever a batch leaves unused.

The last backward before an update runs with torch's reducer armed, so communication overlaps with it. The
reducer then waits for every parameter. Those that the loss did not reach get a second, empty backward. A
rank that had no such last backward (no items, named losses, "auto" micro-batches) gives all of them one.
"""

import contextlib
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import prepare_for_backward
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from fulmen._support import lightning
from fulmen._support.ranks import Ranks
from fulmen.checkpoint.weights import own_parameters
from fulmen.engine.adapters.base import Adapter
from fulmen.engine.hooks import Hooks
from fulmen.engine.optimization.gradients import sparse_weights
from fulmen.engine.parallel.base import ModuleReducer

_ANCHOR = "ddp_anchor"


class _Touch(torch.autograd.Function):
    """`_Touch` makes a loss that reaches the parameters and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros(()).real

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, ...]:
        return (None,) * ctx.count


def _touching(parameters: list[Tensor]) -> Tensor:
    """Return a loss whose backward tells DDP that these parameters are done, even if they are frozen by now."""
    frozen_since = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen_since:
        parameter.requires_grad_(True)
    loss = _Touch.apply(*parameters)
    for parameter in frozen_since:
        parameter.requires_grad_(False)
    return loss


def _empty_sparse_gradient(weight: Tensor) -> Tensor:
    rows = torch.empty(1, 0, dtype=torch.long, device=weight.device)
    return torch.sparse_coo_tensor(rows, weight.detach()[:0], weight.shape, check_invariants=False)


def add_anchor(trainer: Trainer, adapter: Adapter) -> None:
    """Add a dummy parameter if the module has none to train, as a frozen model under a probe. DDP needs one."""
    own = own_parameters(adapter.module)
    if isinstance(trainer.strategy, DDPStrategy) and not adapter.is_plain and not any(p.requires_grad for p in own):
        adapter.callbacks_modules[_ANCHOR] = torch.nn.ParameterList([torch.zeros(1)])


def remove_anchor(adapter: Adapter) -> None:
    if _ANCHOR in adapter.callbacks_modules:
        del adapter.callbacks_modules[_ANCHOR]


def compiling_whole_graphs(wrapper: DistributedDataParallel) -> contextlib.AbstractContextManager[None]:
    """Hide the wrapper from `torch.compile`. It would cut graphs at DDP's buckets, and so change dropout's draws."""
    return lightning.overriding(wrapper, _inside_ddp_forward=contextlib.nullcontext)


def refuse_sparse_over_nccl(wrapper: DistributedDataParallel) -> None:
    is_sparse = any(weight.requires_grad for weight in sparse_weights(wrapper.module))
    if is_sparse and torch.distributed.get_backend(wrapper.process_group) == "nccl":
        raise ValueError(
            "An embedding has sparse=True, and NCCL cannot average sparse gradients. Leave that out, or pass "
            "strategy=DDPStrategy(process_group_backend='gloo')."
        )


def _wait_for_gradients(parameters: list[Tensor]) -> None:
    """Wait for the kernels that are still adding to these gradients.

    Lightning builds DDP on a side stream, where its hooks then run. Autograd makes that stream wait for the one that
    has made a gradient, but a backward that brings no gradient gives it nothing to wait for.
    """
    for device in {one.device for one in parameters if one.is_cuda and one.grad is not None}:
        torch.cuda.current_stream(device).synchronize()


class DDPReducer(ModuleReducer):
    """`DDPReducer` arms DDP's reducer once for each update.

    The wrapper would also broadcast buffers and rebuild its buckets at the start of a forward. Ranks need not call
    forward equally often, so both happen at the update instead.
    """

    def __init__(self, hooks: Hooks, ranks: Ranks, wrapper: DistributedDataParallel) -> None:
        super().__init__(hooks, ranks)
        module, self.wrapper = hooks.module, wrapper
        wrapper.require_forward_param_sync = False
        self._in_reducer = {
            id(parameter): parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad and name not in wrapper.parameters_to_ignore
        }
        self._unwrapped = [parameter for parameter in module.parameters() if id(parameter) not in self._in_reducer]
        self._sparse = sparse_weights(module)
        self._reached: set[int] = set()
        self._is_armed = False
        # The hooks sit on the nodes where DDP's reducer listens, so that both see the same gradients arrive.
        self._handles = [
            get_gradient_edge(parameter).node.register_hook(partial(self._note_reached, key))
            for key, parameter in self._in_reducer.items()
        ]

    def _note_reached(self, key: int, *_: object) -> None:
        self._reached.add(key)

    def backward(self, loss: Tensor, weight: float, only: list[Tensor] | None, *, retain: bool, is_last: bool) -> None:
        is_synced = is_last and only is None
        if is_synced:
            self._meet()
            self._reached.clear()
            self._is_armed = True
            if self.wrapper.find_unused_parameters:  # It sees to the unused ones itself, once any is reached.
                loss = loss + _touching([next(iter(self._in_reducer.values()))])
            if self.module.automatic_optimization:  # Otherwise the strategy's backward does it.
                prepare_for_backward(self.wrapper, loss)
        with contextlib.nullcontext() if is_synced else self.wrapper.no_sync():
            super().backward(loss, weight, only, retain=retain, is_last=is_last)

    def _meet(self) -> None:
        if self.ranks.is_wary:
            self.ranks.exchange(None, doing="averages the gradients")

    def _finish_wrapper(self) -> None:
        if not self._is_armed:
            self._meet()
            self._reached.clear()
        if len(self._reached) < len(self._in_reducer) and not (self._is_armed and self.wrapper.find_unused_parameters):
            for weight in self._sparse:  # The reducer takes no missing gradient for these.
                if weight.grad is None:
                    weight.grad = _empty_sparse_gradient(weight)
            unreached: list[Tensor] = [
                parameter for key, parameter in self._in_reducer.items() if key not in self._reached
            ]
            _wait_for_gradients(unreached)
            loss = _touching(unreached)
            if not self._is_armed:
                prepare_for_backward(self.wrapper, loss)
            loss.backward()
        self._is_armed = self.wrapper.require_forward_param_sync = False
        self.wrapper.reducer._rebuild_buckets()  # It does so once, in the order in which the gradients have come.

    def share_buffers(self) -> None:
        self.wrapper.require_forward_param_sync = True
        self.wrapper._assign_modules_buffers()  # Some may have become each rank's own.
        if self.wrapper.will_sync_module_buffers():
            self.wrapper._sync_buffers()
        self.wrapper.require_forward_param_sync = False

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

"""This file serves FSDP2, with the default sharding and gradients that live in shards.

Every backward reduces its gradients. Skipping that would keep whole, unsharded gradients on each rank
through a window, and that memory is what sharding is meant to save.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fulmen._support.metrics import Metrics
from fulmen._support.ranks import Ranks
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.weights import CALLBACK_OWNED
from fulmen.engine.adapters.base import Adapter
from fulmen.engine.hooks import Hooks
from fulmen.engine.optimization.gradients import total_norm
from fulmen.engine.optimization.guard import running_statistics
from fulmen.engine.parallel import fsdp_precision
from fulmen.engine.parallel.base import ModuleReducer
from fulmen.engine.parallel.same_path import SamePath


def shard(adapter: Adapter, ranks: Ranks) -> None:
    """Shard the module with its `parallelize`, or else in the default way unless it has sharded itself."""
    module, strategy = adapter.module, adapter.module.trainer.strategy
    assert isinstance(strategy, ModelParallelStrategy)
    if not adapter.has_own_sharding and any(map(is_sharded, module.parameters())):
        return
    # DDP starts all ranks from the first one's weights, and FSDP2 does not.
    tensors = (*module.parameters(), *module.buffers())
    ranks.copy_from_first((one for one in tensors if not (one.is_meta or is_sharded(one))), via=strategy.root_device)
    adapter.parallelize(strategy.device_mesh)


def shard_by_default(module: nn.Module, mesh: DeviceMesh, *, with_root: bool = True) -> None:
    """Make FSDP2 units of each top-level network's repeated blocks, then of the network, then of the root."""
    from torch.distributed.fsdp import fully_shard  # Slow to import.

    if mesh["tensor_parallel"].size() > 1:
        raise ValueError(
            "ModelParallelStrategy has a tensor-parallel size above 1, which only your own parallelize= can use. "
            f"For FSDP2 alone pass data_parallel_size={mesh.size()}, tensor_parallel_size=1."
        )
    not_sharded = [one for name, one in module.named_children() if name in CALLBACK_OWNED or isinstance(one, Metrics)]
    whole = {parameter for child in not_sharded for parameter in child.parameters()}
    whole |= {parameter for parameter in module.parameters() if parameter.ndim == 0}  # FSDP2 refuses scalars.
    uses = _count_uses(module)
    networks = [network for child in module.children() if child not in not_sharded for network in _networks(child)]
    candidates = dict.fromkeys(unit for network in networks for unit in (*_blocks(network), network))
    if with_root:
        candidates[module] = None
    # A tied parameter must stay within one unit, so its holders are left to a unit further up.
    units = []
    for unit in candidates:
        inside = _count_uses(unit)
        if inside and all(uses[parameter] == count for parameter, count in inside.items()):
            units.append(unit)
    options: dict[str, Any] = {"mesh": mesh["data_parallel"], "reshard_after_forward": True, "ignored_params": whole}
    is_mixed = module.trainer.precision == "bf16-mixed"  # type: ignore[union-attr]
    for unit in units:
        is_block = unit is not module and unit not in networks
        if not (is_mixed and is_block and fsdp_precision.shard_in_bfloat16(unit, uses, options)):
            fully_shard(unit, **options)


def _count_uses(module: nn.Module) -> Counter[Tensor]:
    """Count under how many names the module holds each parameter."""
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _networks(child: nn.Module) -> Iterator[nn.Module]:
    """Yield the child, or the networks in it if it is a container.

    A unit gathers its weights when it is called, and containers are never called.
    """
    if type(child).forward is nn.Module.forward:
        for inner in child.children():
            yield from _networks(inner)
    else:
        yield child


def _blocks(network: nn.Module) -> Iterator[nn.Module]:
    """Yield the repeated blocks: members of a list that have layers of their own and a sibling of their class."""
    kinds = Counter(type(child) for child in network.children())
    for child in network.children():
        is_repeated = isinstance(network, nn.ModuleList | nn.Sequential) and kinds[type(child)] > 1
        if is_repeated and any(True for _ in child.children()) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child)


def _end_failed_forwards(module: nn.Module) -> None:
    """Have FSDP2 finish with a unit whose forward raises, as a trial's may. It would mix up the next gradients."""
    for layer in module.modules():
        for key, hook in layer._forward_hooks.items():
            if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                layer._forward_hooks_always_called[key] = True


class FSDPReducer(ModuleReducer):
    """`FSDPReducer` leaves the averaging of shards to FSDP2, and averages the parameters that are in no unit."""

    def __init__(self, hooks: Hooks, ranks: Ranks) -> None:
        super().__init__(hooks, ranks)
        self._statistics = list(running_statistics(self.module).values())
        self._unwrapped = [parameter for parameter in self._parameters if not is_sharded(parameter)]
        self._same_path = SamePath(self.module, ranks)
        _end_failed_forwards(self.module)

    def end_evaluation(self) -> None:
        self._same_path.compare(None)

    def close(self) -> None:
        self._same_path.close()

    def backward(self, loss: Tensor, weight: float, only: list[Tensor] | None, *, retain: bool, is_last: bool) -> None:
        self._same_path.compare(loss)
        # The graph holds gathered copies of the parameters, so `inputs=` cannot name them.
        wanted = set(map(id, only or self._parameters))
        others = [(parameter, parameter.grad) for parameter in self._parameters if id(parameter) not in wanted]
        for parameter, _ in others:
            parameter.grad = None
        super().backward(loss, weight, None, retain=retain, is_last=is_last)
        for parameter, gradient in others:
            parameter.grad = gradient

    def norm(self, parameters: Sequence[Tensor], gradients: list[Tensor]) -> Tensor:
        by_shards: dict[int, list[Tensor]] = {}
        for parameter, gradient in zip((p for p in parameters if p.grad is not None), gradients, strict=True):
            by_shards.setdefault(self._count_shards(parameter.grad), []).append(gradient)
        squares = [total_norm(alike).square() * (shards / self.ranks.size) for shards, alike in by_shards.items()]
        squared = sum(squares[1:], squares[0])
        dist.all_reduce(squared)
        return squared.sqrt()

    def _count_shards(self, tensor: Any) -> int:
        """Count the parts that a tensor is cut into. Further ranks hold copies, which must not count twice."""
        if not is_sharded(tensor):
            return 1
        sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return math.prod(size for size, placement in sizes if not placement.is_replicate())

    def share_buffers(self) -> None:
        """Give every rank the first one's running statistics. FSDP2 leaves the other buffers to each rank."""
        self.ranks.copy_from_first(self._statistics)

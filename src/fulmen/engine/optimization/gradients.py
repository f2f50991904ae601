"""This file does arithmetic on lists of gradients, dense, sparse or sharded."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fulmen._support.sharding import local_part


def local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return this rank's gradient values as plain tensors. Changing them in place changes the gradients."""
    values = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        values.append(gradient if type(gradient) is Tensor else local_part(gradient))
    return values


def drop_unused(parameters: Sequence[Tensor], unused_by_rank: Sequence[Iterable[int]]) -> None:
    """Set the gradients that no rank had back to None. `unused_by_rank` has indices into `parameters`.

    Averaging has left zeros there, on which weight decay and momentum would act.
    """
    for index in set(unused_by_rank[0]).intersection(*unused_by_rank[1:]):
        parameters[index].grad = None


def sparse_weights(network: nn.Module) -> list[Tensor]:
    """Return the parameters whose gradients will be sparse."""
    return [m.weight for m in network.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse]


def total_norm(gradients: list[Tensor]) -> Tensor:
    """Return the norm of these gradients together. 16-bit ones are summed in 32 bits, where they cannot overflow."""
    if len({(one.device, one.dtype) for one in gradients}) == 1 and gradients[0].itemsize >= 4:
        # This is `get_total_norm` without its grouping and moving, which take half of its time.
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    terms = [one if one.itemsize >= 4 else torch.linalg.vector_norm(one, dtype=torch.float32) for one in gradients]
    # torch puts the result on the first one's device, and a user may keep a large table on the CPU.
    return nn.utils.get_total_norm(sorted(terms, key=lambda one: one.is_cpu))


def multiply(gradients: list[Tensor], factor: float | Tensor) -> None:
    """Multiply the gradients in place. Some may be on the CPU while `factor` is on the device."""
    if isinstance(factor, Tensor) and not factor.is_cpu and (on_cpu := [one for one in gradients if one.is_cpu]):
        torch._foreach_mul_(on_cpu, factor.cpu())
        gradients = [one for one in gradients if not one.is_cpu]
    if gradients and (isinstance(factor, Tensor) or factor != 1):
        torch._foreach_mul_(gradients, factor)


def clip_by_norm(gradients: list[Tensor], limit: float, norm: Tensor) -> None:
    """Clip in place as `torch.nn.utils.clip_grad_norm_` does, with a norm that is known already."""
    # Reading a norm on the CPU costs no wait, and can spare the multiplication or the clamp.
    ratio = (norm.item() + 1e-6) / limit if norm.is_cpu else 1
    if ratio < 0.999:
        return
    factor = (norm + 1e-6).reciprocal_().mul_(limit)
    multiply(gradients, factor if ratio > 1.001 else factor.clamp_(max=1.0))


def clip_by_value(gradients: list[Tensor], limit: float) -> None:
    torch._foreach_clamp_min_(gradients, -limit)
    torch._foreach_clamp_max_(gradients, limit)

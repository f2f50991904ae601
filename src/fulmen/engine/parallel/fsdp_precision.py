"""Under "bf16-mixed", this file has FSDP2 gather a block's weights in bfloat16, with the same result as autocast's.

Otherwise autocast would copy the gathered weights, and those copies would stay whole on every rank until backward.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fulmen._support.sharding import is_sharded

_PRODUCTS = (nn.Linear, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def shard_in_bfloat16(block: nn.Module, uses: Counter[Tensor], options: dict[str, Any]) -> bool:
    """Shard a block with these options of `fully_shard`, unless it has weights that autocast might leave in 32 bits.

    Its normalization layers become units of their own. `uses` counts each parameter's names in the whole module.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # Slow to import.

    if (norms := _norms_beside_products(block, options["ignored_params"], uses)) is None:
        return False
    for norm in norms:
        fully_shard(norm, **options)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    fully_shard(block, **options, mp_policy=policy)
    vars(block)["forward"] = _under_autocast(block, options["mesh"].device_type)
    return True


def gathers_in_16_bits(module: nn.Module) -> bool:
    """Say whether any unit has such a policy, be it from here or the user's own."""
    units: list[Any] = [layer for layer in module.modules() if hasattr(type(layer), "_get_fsdp_state")]
    return any(unit._get_fsdp_state()._mp_policy.param_dtype in (torch.bfloat16, torch.float16) for unit in units)


def _norms_beside_products(
    block: nn.Module, whole: Collection[Tensor], uses: Counter[Tensor]
) -> list[nn.Module] | None:
    """Return a block's normalization layers if autocast would cast all its other weights, and otherwise None."""
    norms, has_products = [], False
    for layer in block.modules():
        own = [one for one in layer.parameters(recurse=False) if not (is_sharded(one) or one in whole)]
        if not own:
            continue
        is_leaf = layer is not block and not any(layer.children()) and type(layer).forward is not nn.Module.forward
        if isinstance(layer, _PRODUCTS) or type(layer).__module__ == "transformers.pytorch_utils":  # GPT-2's Conv1D.
            has_products = True
        elif is_leaf and all(one.ndim == 1 and uses[one] == 1 for one in own):
            norms.append(layer)
        else:
            return None
    return norms if has_products else None


def _under_autocast(block: nn.Module, device_type: str) -> Callable[..., Any]:
    """Return the block's forward, which a hook may call too. Hooks run outside autocast, and expect 32 bits back."""
    own, is_checked = block.forward, False

    def forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_checked
        if torch.compiler.is_compiling() or is_checked:
            return own(*args, **kwargs)
        with _RefusingFullPrecision(block, device_type):
            output = own(*args, **kwargs)
        is_checked = True
        return output

    @functools.wraps(own)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(device_type):
            return forward(*args, **kwargs)
        with torch.autocast(device_type, torch.bfloat16):
            output = forward(*args, **kwargs)
        return apply_to_collection(output, Tensor, lambda one: one.float() if one.dtype is torch.bfloat16 else one)

    return wrapped


class _RefusingFullPrecision(TorchFunctionMode):
    """`_RefusingFullPrecision` raises if a block computes with a weight where it has turned autocast off.

    That weight is rounded already.
    """

    def __init__(self, block: nn.Module, device_type: str) -> None:
        super().__init__()
        self._names = {id(one): name for name, one in block.named_parameters() if one.dtype is torch.bfloat16}
        self._block, self._device_type = type(block).__name__.removeprefix("FSDP"), device_type

    def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        is_question = getattr(function, "__name__", "") in ("__get__", "size")
        names = [self._names[id(one)] for one in args if id(one) in self._names]
        if names and not (is_question or torch.is_autocast_enabled(self._device_type)):
            raise ValueError(
                f"{self._block} uses {names[0]} with autocast off, and under 'bf16-mixed' FSDP2 gathers that weight in "
                "bfloat16. To keep 32 bits, call fully_shard on the blocks and the network yourself, in parallelize= "
                "or configure_model."
            )
        return function(*args, **(kwargs or {}))

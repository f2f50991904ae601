"""This file gives the weights in a transformers model's files the names and shapes that the model has in memory.

Those differ for many models: experts are saved one by one and joined at loading, and old files have old names.
transformers 5 knows the rules. It would apply them to all weights at once, and here that waits until each is read.
"""

import copy
import functools
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen._support.sharding import local_part, sharded_like
from fulmen.checkpoint.stored import Stored, loaded


class _Source(NamedTuple):
    """`_Source` holds one of the saved tensors that a converter takes."""

    name: str
    pattern: str
    value: Tensor | Stored


def converted_for(model: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    if not find_spec("transformers.conversion_mapping"):  # Before version 5, files and models were alike.
        return dict(saved)
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, live = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    found, groups = {}, dict[str, list[_Source]]()
    for name in sorted(saved, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, live)
        if target not in live:
            found[name] = saved[name]
        elif pattern is None:
            found[target] = saved[name]
        else:
            groups.setdefault(target, []).append(_Source(name, pattern, saved[name]))
    for target, sources in groups.items():
        converter = next(rule for rule in converters if sources[0].pattern in rule.source_patterns)
        convert = functools.partial(_convert, converter, model, target, sources)
        for name, one in convert(on_meta=True).items():
            found[name] = Stored(one.shape, one.dtype, name, functools.partial(_fill, convert, name))
    return found


def _convert(converter: Any, model: Any, target: str, sources: list[_Source], *, on_meta: bool) -> dict[str, Tensor]:
    """Run a converter. On the meta device that reads nothing, and gives only names and shapes."""
    converter = copy.deepcopy(converter)
    for name, pattern, value in sources:
        blank = functools.partial(torch.empty, value.shape, dtype=value.dtype, device="meta")
        converter.add_tensor(target, name, pattern, blank if on_meta else functools.partial(loaded, value))
    results = converter.convert(target, model=model, config=model.config)
    return {name: one[0] if isinstance(one, list) else one for name, one in results.items()}


def _fill(convert: Any, name: str, into: Tensor) -> None:
    local_part(into).copy_(local_part(sharded_like(into, convert(on_meta=False)[name])))

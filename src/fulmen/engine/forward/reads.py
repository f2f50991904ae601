"""This file sees which of some tensors a piece of the user's code reads."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class ReadWatcher(TorchFunctionMode):
    """`ReadWatcher` collects in `names` those of the given tensors that a torch function receives inside it."""

    def __init__(self, tensors: Mapping[str, Tensor], counts: Callable[[Any, Any], bool] | None = None) -> None:
        """`counts` says by a call's function and result whether the call counts."""
        super().__init__()
        self._counts = counts
        self.names: set[str] = set()
        self._watched = {id(tensor): (name, tensor) for name, tensor in tensors.items()}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = [self._watched[id(one)][0] for one in tree_leaves((args, kwargs)) if id(one) in self._watched]
        result = function(*args, **kwargs or {})
        if names and (self._counts is None or self._counts(function, result)):
            self.names.update(names)
        return result

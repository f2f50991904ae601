"""A selector says whether it accepts a parameter, and how strong its claim is."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fulmen._support import config
from fulmen.optim.forms import name_of, parse_argument

SELECTOR_KEYS = ("modules", "include", "exclude", "ndim", "filter")

Patterns = tuple[re.Pattern[str], ...]


class Candidate(NamedTuple):
    """`Candidate` holds a parameter with all its names. A tied one has several."""

    parameter: Tensor
    names: list[str]
    in_norm_layer: bool = False


@dataclass(frozen=True)
class Selector:
    """`Selector` holds the conditions by which an entry or a group accepts parameters."""

    path: str
    modules: Patterns = ()
    include: Patterns = ()
    exclude: Patterns = ()
    ndim: int | None = None
    filter: Callable[[str, Tensor], bool] | None = None

    def claim(self, candidate: Candidate) -> tuple[int, ...] | None:
        """Return a key by which the strongest selector sorts first, or None if this one refuses the parameter."""
        parameter, names, _ = candidate
        if any_found(self.exclude, names) or (self.include and not any_found(self.include, names)):
            return None
        if self.ndim not in (None, parameter.ndim) or (self.filter and not self.filter(names[0], parameter)):
            return None
        matches = [match for name in names if (match := match_module(self.modules, name))]
        if self.modules and not matches:
            return None
        if self.include or self.ndim is not None or self.filter:
            return (0,)
        if matches:
            depth, length = max(matches)
            return (1, -depth, -length)
        return (2,) if self.exclude else (3,)

    def __str__(self) -> str:
        patterns = {key: getattr(self, key) for key in ("modules", "include", "exclude")}
        parts = [f"{key}={' | '.join(p.pattern for p in given)}" for key, given in patterns.items() if given]
        if self.ndim is not None:
            parts.append(f"ndim={self.ndim}")
        if self.filter is not None:
            parts.append(f"filter={name_of(self.filter)}")
        return ", ".join(parts)


def any_found(patterns: Patterns, names: list[str]) -> bool:
    return any(pattern.search(name) for pattern in patterns for name in names)


def modules_above(parameter_name: str) -> list[str]:
    """Give the qualified names of the modules that hold a parameter, from the root ("") down."""
    parts = parameter_name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def match_module(patterns: Patterns, parameter_name: str) -> tuple[int, int] | None:
    """Return the depth at which a match starts above this parameter, and that match's length."""
    starts = []
    for pattern in patterns:
        for depth, module_name in enumerate(modules_above(parameter_name)):
            if match := pattern.match(module_name):
                starts.append((depth, match.end()))
                break
    return max(starts, default=None)


def compile_regex(regex: Any, path: str) -> re.Pattern[str]:
    if not isinstance(regex, str | re.Pattern):
        raise ValueError(f"{path}: expected a regular expression as text, got {regex!r}.")
    try:
        return re.compile(regex)
    except re.error as error:
        raise ValueError(f"{path}: {regex!r} is not a valid regular expression: {error}.") from None


def parse_patterns(given: Any, path: str) -> Patterns:
    if given is None:
        return ()
    return tuple(compile_regex(regex, path) for regex in (given if isinstance(given, list | tuple) else [given]))


def parse_selector(given: Mapping[str, Any], path: str) -> Selector:
    modules, include, exclude = (parse_patterns(given.get(key), f"{path}.{key}") for key in SELECTOR_KEYS[:3])
    for key, patterns in (("modules", modules), ("include", include)):
        if given.get(key) is not None and not patterns:
            raise ValueError(f"{path}.{key}: an empty list selects nothing. Leave the key out to select all.")
    ndim = None if given.get("ndim") is None else config.whole_number(given["ndim"], f"{path}.ndim", minimum=0)
    accepts = parse_argument(given.get("filter"), f"{path}.filter", None)
    if accepts is not None and not callable(accepts):
        raise ValueError(f"{path}.filter: expected a callable (name, parameter), got {accepts!r}.")
    return Selector(path, modules, include, exclude, ndim, accepts)

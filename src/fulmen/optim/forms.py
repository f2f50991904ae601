"""This file brings the ways to name an optimizer or scheduler to one: a factory and its keyword arguments."""

import ast
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fulmen._support import config
from fulmen._support.names import nearest, unknown

TYPE_KEYS = ("type", "_target_")
_HYDRA_SWITCHES = ("_partial_", "_convert_", "_recursive_")
_AFTER_WARMUP = {  # What follows the warmup, by the first of these patterns that another library's name has.
    "restart": "CosineAnnealingWarmRestarts",
    "cos": "CosineAnnealingLR",
    "poly": "PolynomialLR",
    "stable|wsd": "WarmupStableDecay",
    "multi_?step": "MultiStepLR",
    "linear(?!_?warm)|decay": "LinearLR",
}


@dataclass(frozen=True)
class Kind:
    """`Kind` describes one kind of thing that a form can name: optimizers or schedulers."""

    noun: str
    known: Mapping[str, Callable[..., Any]]
    own_keys: tuple[str, ...]  # Read by fulmen and not passed on to the factory.


@dataclass(frozen=True)
class Form:
    """`Form` holds a parsed form. `own` has the keys that fulmen reads itself, and `path` names it in errors."""

    path: str
    factory: Callable[..., Any] | None  # None: the config names none, so the default applies.
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    own: Mapping[str, Any] = field(default_factory=dict)


def parse_form(value: Any, path: str, kind: Kind, default: Callable[..., Any]) -> Form:
    """Parse one optimizer or scheduler.

    `default` is the factory whose arguments are valid when the config names none.
    """
    given = dict(value) if isinstance(value, Mapping) else {"type": value}
    for switch in _HYDRA_SWITCHES:
        given.pop(switch, None)
    targets = [given.pop(key) for key in TYPE_KEYS if key in given]
    if len(targets) > 1:
        raise ValueError(f"{path}: has both 'type' and '_target_'. Keep one.")
    factory = _find_factory(targets[0], path, kind) if targets else None
    while isinstance(factory, functools.partial) and not factory.args:
        given = {**config.unwrap(factory.keywords), **given}
        factory = factory.func
    own = {key: given.pop(key) for key in kind.own_keys if key in given}

    parameters = keyword_parameters(factory or default)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory or default).parameters.values())
    kwargs = {}
    for key, item in given.items():
        if key not in parameters and not takes_any:
            what = f"argument of {name_of(factory or default)}"
            if factory is None:
                what += f" (the default; 'type' names another {kind.noun})"
            raise unknown(f"{path}.{key}", what, key, [*parameters, *kind.own_keys, "type"])
        usual = parameters[key].default if key in parameters else None
        annotation = parameters[key].annotation if key in parameters else None
        kwargs[key] = parse_argument(item, f"{path}.{key}", usual, annotation)
    return Form(path, factory, kwargs, own)


def keyword_parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return what a factory takes by name, after its first argument (the parameters or the optimizer)."""
    parameters = list(inspect.signature(factory).parameters.values())[1:]
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def name_of(factory: object) -> str:
    return getattr(factory, "__name__", type(factory).__name__)


def parse_argument(value: Any, path: str, usual: Any, annotation: Any = None) -> Any:
    """Read a value in the light of the argument's usual value and annotation, so that "1e-3" is a number."""
    if isinstance(value, Mapping) and "_target_" in value:
        return _instantiate(value, path)
    words = set(re.findall(r"\w+", str(annotation)))
    if isinstance(usual, str) or words & {"str", "Literal"}:
        return value.strip() if isinstance(value, str) else value
    if config.is_none(value):
        return None
    if isinstance(usual, bool) or "bool" in words:
        return config.flag(value, path)
    if isinstance(value, str) and re.fullmatch(r"\s*[(\[][-+\d.eE,\s]*[)\]]\s*", value):
        value = _read_sequence(value, path)
    if isinstance(value, list | tuple):
        is_tuple = isinstance(usual, tuple)
        items = [
            parse_argument(item, f"{path}[{i}]", 0.0 if is_tuple else None, annotation) for i, item in enumerate(value)
        ]
        return tuple(items) if is_tuple else items
    if isinstance(value, str):
        if isinstance(usual, int | float | tuple) or words & {"int", "float"}:
            value = config.number(value, path)
        elif (spelled := config.read_number(value)) is not None:
            value = spelled
    if isinstance(value, float) and value.is_integer() and "int" in words and "float" not in words:
        return int(value)
    return value


def _read_sequence(text: str, path: str) -> Any:
    """Read a text such as `(0.9, 0.95)`, which is what YAML makes of a tuple."""
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError):
        raise ValueError(f"{path}: expected a list of numbers, got {text!r}.") from None


def _find_factory(target: Any, path: str, kind: Kind) -> Callable[..., Any]:
    if isinstance(target, str):
        name = target.strip()
        for known, factory in kind.known.items():
            if known.lower() == name.lower():
                return factory
        if "." not in name:
            raise _of_another_library(name, path, kind) or unknown(path, f"{kind.noun} {name!r}", name, kind.known)
        try:
            target = _import(name, path, kind.known)
        except ValueError as error:
            if advice := _of_another_library(name.rpartition(".")[2], path, kind):
                raise ValueError(f"{advice} {name!r} cannot be imported ({error.__cause__}).") from error
            raise
    if not callable(target):
        raise ValueError(
            f"{path}: expected the name of {'an' if kind.noun[0] == 'o' else 'a'} {kind.noun}, a dict with "
            f"'type', a class or a callable that builds it; got {type(target).__name__}."
        )
    return target


def _of_another_library(name: str, path: str, kind: Kind) -> ValueError | None:
    """Return the error for a name that other libraries give to a schedule with a warmup, or None for any other name."""
    words = name.lower()
    if "warmup" not in kind.own_keys or nearest(name, kind.known, cutoff=0.9):
        return None
    if not (re.search("warm_?up", words) or words in ("cosine", "linear", "cosinelrscheduler", "cosine_with_restarts")):
        return None
    after = next((known for word, known in _AFTER_WARMUP.items() if re.search(word, words)), "ConstantLR")
    return ValueError(
        f"{path}: unknown {kind.noun} {name!r}. Here any scheduler takes a 'warmup', in steps or as a share of the "
        f"run: write {{'type': {after!r}, 'warmup': 0.05}}."
    )


def _import(dotted: str, path: str, known: Mapping[str, Any]) -> Any:
    try:
        return pkgutil.resolve_name(dotted)
    except (ImportError, AttributeError, ValueError) as error:
        raise unknown(path, f"path {dotted!r} ({error})", dotted.rpartition(".")[2], known) from error


def _instantiate(node: Mapping[str, Any], path: str) -> Any:
    """Build a Hydra node that is given as an argument, such as LambdaLR's function."""
    target = _import(node["_target_"], path, {})
    kwargs = {
        key: parse_argument(item, f"{path}.{key}", None)
        for key, item in node.items()
        if key not in ("_target_", *_HYDRA_SWITCHES)
    }
    return functools.partial(target, **kwargs) if node.get("_partial_") else target(**kwargs)

"""This file decides which optimizer gets which parameter."""

from collections.abc import Collection, Sequence

from torch import nn

from fulmen._support.names import did_you_mean, listing, uncompiled
from fulmen.optim.selector import Candidate, Selector, any_found, modules_above


def list_candidates(root: nn.Module, skip: Collection[str] = ()) -> list[Candidate]:
    """List every parameter that could be trained, frozen ones too, but not those of the children in `skip`."""
    found: dict[int, Candidate] = {}
    for prefix, module in root.named_modules(remove_duplicate=False):
        if prefix.partition(".")[0] in skip:
            continue
        for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"{name} has no shape yet. Call its lazy module on one batch before training.")
            if parameter.is_floating_point() or parameter.is_complex():
                candidate = found.setdefault(id(parameter), Candidate(parameter, [], _is_norm_layer(module)))
                candidate.names.append(uncompiled(name))
    return list(found.values())


def _is_norm_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm | nn.RMSNorm)  # The others' parameters always have one axis.


def assign(
    selectors: Sequence[Selector], candidates: Sequence[Candidate], *, first_wins: bool = False
) -> tuple[list[list[Candidate]], list[Candidate]]:
    """Return each selector's parameters, and those that nobody gets. A selector that gets none is an error."""
    for selector in selectors:
        _check_patterns(selector, candidates)
    shares: list[list[Candidate]] = [[] for _ in selectors]
    left_over: list[Candidate] = []
    for candidate in candidates:
        claims = [
            (() if first_wins else claim, index)
            for index, selector in enumerate(selectors)
            if (claim := selector.claim(candidate)) is not None
        ]
        (shares[min(claims)[1]] if claims else left_over).append(candidate)
    for selector, share in zip(selectors, shares, strict=True):
        if not share:
            raise ValueError(f"{selector.path}: gets no parameter. {_why_nothing(selector, selectors, shares)}")
    return shares, left_over


def _check_patterns(selector: Selector, candidates: Sequence[Candidate]) -> None:
    """Refuse a regex that finds nothing, or a typo in a list or an `exclude` would pass unseen."""
    if not (selector.modules or selector.include or selector.exclude):
        return
    names = [name for candidate in candidates for name in candidate.names]
    modules = list(dict.fromkeys(module for name in names for module in modules_above(name)))
    for pattern in selector.modules:
        if not any(map(pattern.match, modules)):
            raise ValueError(
                f"{selector.path}.modules: {pattern.pattern!r} matches no module."
                f"{did_you_mean(pattern.pattern, modules)} Modules here: {listing(filter(None, modules))}"
            )
    for key in ("include", "exclude"):
        for pattern in getattr(selector, key):
            if not any_found((pattern,), names):
                parts = {part for name in names for part in name.split(".")}
                raise ValueError(
                    f"{selector.path}.{key}: {pattern.pattern!r} matches no parameter."
                    f"{did_you_mean(pattern.pattern, [*names, *sorted(parts)])} Parameters here: {listing(names)}"
                )


def _why_nothing(selector: Selector, selectors: Sequence[Selector], shares: list[list[Candidate]]) -> str:
    rivals = [
        rival.path
        for rival, share in zip(selectors, shares, strict=True)
        if any(selector.claim(candidate) is not None for candidate in share)
    ]
    if rivals:
        return f"All that it accepts goes to {listing(rivals)}. Narrow one selector, or drop this one."
    if str(selector):
        return f"None passes all of: {selector}."
    return "The module has none: pass a network as a keyword (net=...), or optim=None to train nothing."

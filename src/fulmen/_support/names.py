"""This file handles names in messages, and names of parameters."""

import difflib
import functools
from collections.abc import Iterable

WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # What wrappers call the module inside them.
_MOST_LISTED = 20


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the valid name that is most like `name`, whatever the case, or None if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    matches = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def listing(names: Iterable[object]) -> str:
    """Join names with commas for a message. A long list is cut short, and an empty one reads "none"."""
    texts = [str(name) for name in names]
    if len(texts) > _MOST_LISTED:
        texts = [*texts[:_MOST_LISTED], "..."]
    return ", ".join(texts) or "none"


def did_you_mean(name: object, valid: Iterable[str]) -> str:
    """Return a question that suggests the nearest valid name, to append to a sentence. It may be empty."""
    match = nearest(name, valid)
    return f" Did you mean {match!r}?" if match else ""


def unknown(path: str, what: str, name: object, valid: Iterable[str]) -> ValueError:
    """Return the error for an unknown name. It suggests the nearest valid one, or else lists them."""
    valid = list(valid)
    return ValueError(f"{path}: unknown {what}.{did_you_mean(name, valid) or f' Valid: {listing(valid)}.'}")


@functools.lru_cache(maxsize=4096)
def uncompiled(name: str) -> str:
    """Return a qualified name as it would be had no module been wrapped, by `torch.compile` or `checkpoint_wrapper`."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED)

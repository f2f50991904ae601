"""Names in messages, and names of parameters."""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 20


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    matches = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def listing(names: Iterable[object]) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:_MOST_LISTED] + ["..."] * (len(texts) > _MOST_LISTED)) or "none"


def did_you_mean(name: object, valid: Iterable[str]) -> str:
    """The nearest valid name as a question, or nothing. Made to be appended to a sentence."""
    match = nearest(name, valid)
    return f" Did you mean {match!r}?" if match else ""


def unknown(path: str, what: str, name: object, valid: Iterable[str]) -> ValueError:
    valid = list(valid)
    return ValueError(f"{path}: unknown {what}.{did_you_mean(name, valid) or f' Valid: {listing(valid)}.'}")


def uncompiled(name: str) -> str:
    """A qualified name as it would be had no module been wrapped in `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")

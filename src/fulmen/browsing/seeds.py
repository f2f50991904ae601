"""This file joins runs that differ only in their seed, for `--average-seeds`."""

import dataclasses
import itertools
import math
import re
import statistics
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from fulmen._support.host_keys import is_stamped
from fulmen.browsing.comparing import Found, flattened
from fulmen.run_folder.status import Status


class Spread(NamedTuple):
    """`Spread` holds one value over several seeds.

    The standard deviation is a sample's, and so None for a single run.
    """

    mean: float
    std: float | None
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread | None":
        if not (known := [value for value in values if value is not None]):
            return None
        if not all(map(math.isfinite, known)):  # A seed that has diverged must show.
            return cls(sum(known) / len(known), math.nan if len(known) > 1 else None, len(known))
        return cls(statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None, len(known))


def groups_of(runs: Sequence[Found]) -> list[list[Found]]:
    """Put the runs together that have the same status and settings, but for their seeds."""
    groups: list[list[Found]] = []
    for run in runs:
        if group := next((group for group in groups if _are_alike(group[0], run)), None):
            group.append(run)
        else:
            groups.append([run])
    return [version for group in groups for version in _by_version(group)]


def _settings_of(status: Status) -> dict[str, Any]:
    return dict(flattened({**status.recipe, **_without_stamped_paths(status.settings)}, ""))


def _without_stamped_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out the paths with a time of day in them, such as Hydra's output folder."""
    paths = settings.get("paths") or {}
    return {**settings, "paths": {name: path for name, path in paths.items() if not is_stamped(path)}}


def _seeds_of(run: Found) -> tuple[str, ...]:
    settings = _settings_of(run.status) if run.status else {}
    return tuple(str(value) for name, value in settings.items() if _is_seed(name))


def _are_alike(first: Found, second: Found) -> bool:
    """Say whether two runs differ only in their seeds. A text may have the seed in it, as "mlp-s3" does."""
    if first.status is None or second.status is None or first.status.state != second.status.state:
        return False
    ours, theirs = _settings_of(first.status), _settings_of(second.status)
    seeds = set(zip(_seeds_of(first), _seeds_of(second), strict=False))
    for name in ours.keys() | theirs.keys():
        one, other = ours.get(name), theirs.get(name)
        if _is_seed(name) or repr(one) == repr(other):
            continue
        if not (isinstance(one, str) and isinstance(other, str)):
            return False
        pairs = itertools.zip_longest(re.split(r"(\d+)", one), re.split(r"(\d+)", other))
        if any(pair[0] != pair[1] and pair not in seeds for pair in pairs):
            return False
    return True


def _by_version(group: list[Found]) -> list[list[Found]]:
    """Split a group in which a seed comes again, since its code must then have changed.

    Unless each seed is there equally often, nothing says which version a run has, and none is averaged.
    """
    by_seed: dict[tuple[str, ...], list[Found]] = {}
    for run in group:
        by_seed.setdefault(_seeds_of(run), []).append(run)
    if len(set(map(len, by_seed.values()))) == 1:
        return list(map(list, zip(*by_seed.values(), strict=True)))
    print(
        f"{group[0].storage} and {len(group) - 1} more are not averaged: they have the same settings, and only some "
        "seeds come twice. Give each version of the code a name in config.",
        file=sys.stderr,
    )
    return [[run] for run in group]


def without_seeds(run: Found) -> Found:
    """Return a run as it stands for its group."""
    if run.status is None:
        return run
    settings = _dropping_seeds(_without_stamped_paths(run.status.settings))
    status: Status = dataclasses.replace(run.status, recipe=_dropping_seeds(run.status.recipe), settings=settings)
    return run._replace(status=status)


def _dropping_seeds(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if not _is_seed(str(name))}
    return {name: _dropping_seeds(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _is_seed(name: str) -> bool:
    """Say whether a setting is a seed, as `config.seed` and `hparams.data_seed` are."""
    own = name.rpartition(".")[2].lower()
    return own in ("seed", "seed_everything") or own.endswith(("_seed", "-seed"))

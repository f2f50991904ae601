"""Joins runs that differ only in their seed, for `--average-seeds`."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from fulmen.browsing.comparing import Found, flattened
from fulmen.run_folder.status import Status


class Spread(NamedTuple):
    """Holds one value over several seeds. The standard deviation is a sample's, and so None for a single run."""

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
    """Put the runs together that have the same status and settings, but for their seeds and paths.

    Two that have the same seeds too differ in their code, and so stay apart.
    """
    groups: dict[object, list[Found]] = {}
    seen: list[tuple[str, str]] = []
    for run in runs:
        if run.status is None:
            groups[run.storage.root] = [run]
            continue
        settings = dict(flattened({**run.status.recipe, **run.status.settings, "paths": {}}, ""))
        seeds = repr([value for name, value in settings.items() if _is_seed(name)])
        rest = repr(
            [run.status.state, sorted((name, repr(one)) for name, one in settings.items() if not _is_seed(name))]
        )
        groups.setdefault((rest, seen.count((rest, seeds))), []).append(run)
        seen.append((rest, seeds))
    return list(groups.values())


def without_seeds(run: Found) -> Found:
    """Return a run as it stands for its group."""
    if run.status is None:
        return run
    settings = _dropping_seeds({**run.status.settings, "paths": {}})
    status: Status = dataclasses.replace(run.status, recipe=_dropping_seeds(run.status.recipe), settings=settings)
    return run._replace(status=status)


def _dropping_seeds(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if not _is_seed(str(name))}
    return {name: _dropping_seeds(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _is_seed(name: str) -> bool:
    """Say whether a setting is a seed, as `config.seed` and `hparams.data_seed` are."""
    own = name.rpartition(".")[2].lower()
    return own in ("seed", "seed_everything") or own.endswith(("_seed", "-seed"))

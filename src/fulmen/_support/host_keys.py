"""Tells the settings that describe an experiment from those that only describe where and how long it runs."""

import re
from collections.abc import Mapping
from typing import Any

_HOST_SPECIFIC = re.compile(r"(\w+_)?workers|max_(epochs|steps|time)|run_dir|mirror|(local_|global_|node_)rank")


def is_path(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("/", "./", "../", "~"))


def drop_host_specific_keys(settings: Mapping[str, Any], max_epochs: float | None = None) -> dict[str, Any]:
    """Return a config without the paths, worker counts and limits that people keep in it.

    A key such as `epochs` counts as the limit unless it differs from `max_epochs`: then it may be a warm-up's length.
    """
    kept = {}
    for name, value in settings.items():
        is_limit = name in ("epochs", "num_epochs") and max_epochs in (None, value)
        if not (is_limit or is_path(value) or _HOST_SPECIFIC.fullmatch(str(name))):
            kept[name] = drop_host_specific_keys(value, max_epochs) if isinstance(value, dict) else value
    return kept

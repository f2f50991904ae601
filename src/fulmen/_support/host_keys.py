"""This file tells the settings that describe an experiment from those that only describe where and how long it runs."""

import re
from collections.abc import Mapping
from typing import Any

_HOST_SPECIFIC = re.compile(
    r"(\w+_)?workers|(local_|global_|node_)rank|world_size|devices?|num_nodes|host(name)?|master_(addr|port)|job_id"
    r"|(out|output|log|logging|save|work|working|checkpoint|ckpt|cache|run|results?)_?(dir|folder|path)"
    r"|max_(epochs|steps|time)|mirror|on_change|resume_hparams|save_every|keep_last"
)
_TIME_OF_DAY = re.compile(r"20\d\d-?\d\d-?\d\d[/_T-]\d\d[-_:]?\d\d[-_:]?\d\d")  # As in Hydra's output folder.


def is_path(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("/", "./", "../", "~"))


def is_stamped(value: object) -> bool:
    return isinstance(value, str) and _TIME_OF_DAY.search(value) is not None


def drop_host_specific_keys(settings: Mapping[str, Any], max_epochs: float | None = None) -> dict[str, Any]:
    """Return a config without the paths, hosts, worker counts and limits that people keep in it.

    A key such as `epochs` counts as the limit unless it differs from `max_epochs`: then it may be a warm-up's length.
    """
    kept = {}
    for name, value in settings.items():
        is_limit = name in ("epochs", "num_epochs") and max_epochs in (None, value)
        if not (is_limit or is_path(value) or is_stamped(value) or _HOST_SPECIFIC.fullmatch(str(name))):
            kept[name] = drop_host_specific_keys(value, max_epochs) if isinstance(value, dict) else value
    return kept

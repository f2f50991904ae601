"""This file hides the lines of Lightning's that say nothing about a run, only while fulmen builds or runs one."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator

from fulmen._support import messages

_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero")
_LINES = re.compile(r".{0,2}Tip: For seamless cloud|TPU available: False|`Trainer.fit` stopped")
_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated"  # Lightning's own use of torch.
    r"|The number of training batches \(\d+\) is smaller than the logging interval"  # A run logs at each epoch's end.
)


def _is_worth_saying(record: logging.LogRecord) -> bool:
    return not _LINES.match(str(record.msg))


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Hide those lines during the block. `catch_warnings` would also undo filters that other code adds meanwhile."""
    warnings.filterwarnings("ignore", _WARNINGS)
    own = warnings.filters[0]
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_worth_saying)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(_is_worth_saying)
        with contextlib.suppress(ValueError):
            warnings.filters.remove(own)  # type: ignore[attr-defined]


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Silence a trial run: fulmen's messages, Lightning's, and all warnings."""
    level = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"), messages.captured():
            yield
    finally:
        logging.disable(level)

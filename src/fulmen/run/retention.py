"""Which of a run's checkpoints stay on the disk."""

import math
import re

import torch
from lightning.pytorch import LightningModule, Trainer

from fulmen._support import messages
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen._support.sharding import local_part
from fulmen.checkpoint.names import oldest_first
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.run.options import KEEP_LAST, Options
from fulmen.run_folder.record import Record


def keep_last_of(options: Options, record: Record) -> int | None:
    """The default never deletes what an earlier call asked to keep."""
    if options.keep_last is not KEEP_LAST or not record.kept:
        return options.keep_last and int(options.keep_last)
    earlier: int | None = record.keep_last
    if not record.recipes and (path := options.run_dir / "config.yaml").is_file():  # Format 1 has it only there.
        found = re.search(r"^  keep_last: (\d+|null)$", path.read_text("utf-8", "replace"), re.M)
        earlier = earlier if found is None else None if found[1] == "null" else int(found[1])
    return earlier and max(earlier, int(KEEP_LAST))


def names_with_nan(module: LightningModule, ranks: Ranks) -> set[str]:
    """A collective."""
    named = [*module.named_parameters(), *module.named_buffers()]
    tensors = {
        name: local_part(tensor).detach()
        for name, tensor in named
        if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.element_size() > 1
        if not is_callback_owned(name)
    }
    maxima = {name: tensor.max() for name, tensor in tensors.items() if tensor.numel()}  # NaN if any element is.
    return set().union(*ranks.exchange({name for name, value in maxima.items() if math.isnan(value.item())}))


def protect_last_good(record: Record, spoilt: set[str]) -> None:
    if record.kept and not record.has_nan:
        record.protected = sorted({*record.protected, record.kept[-1]})
    if not record.has_nan:
        last_good = f"The last checkpoint without it, {record.kept[-1]}, is kept." if record.kept else ""
        messages.warn(f"Training has put NaN in {listing(sorted(spoilt))}. {last_good}")
    record.has_nan = True


def remove_old(trainer: Trainer, options: Options, record: Record, on_disk: list[str] | None) -> list[str]:
    """Returns the names that stay. The folder is listed only at first, for what a kill has left behind."""
    if not (record.keep_last and trainer.is_global_zero):
        return []
    names = [path.name for path in oldest_first(options.checkpoints)] if on_disk is None else on_disk
    wanted = (*record.kept, *record.damaged, *record.protected, record.best_name)
    for name in (name for name in names if name not in wanted):
        trainer.strategy.remove_checkpoint(options.checkpoints / name)
    return list(dict.fromkeys(name for name in (*names, *record.kept) if name in wanted))

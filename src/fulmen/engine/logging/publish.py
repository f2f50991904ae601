"""This file says where recorded values go: callbacks, the progress bar and the loggers."""

from collections.abc import Collection, Iterable, Mapping

import torch
from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen.data.loader import Loader


def publish(trainer: Trainer, values: Mapping[str, float], taken: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """Show values to callbacks and the bar, and return them for the loggers.

    Names that `self.log` has `taken` are left out.
    """
    tensors = {
        name: torch.tensor(value, dtype=torch.float64)
        for name, value in values.items()
        if name.partition("/dataloader_idx_")[0] not in taken
    }
    trainer.callback_metrics.update(tensors)
    on_bar = {n: values[n] for n in tensors if n.startswith(("train_loss", "val_")) and not n.endswith("_epoch")}
    trainer.progress_bar_metrics.update(list(on_bar.items())[:4])
    return tensors


def publish_evaluation(
    trainer: Trainer, by_loader: Mapping[int | None, Mapping[str, float]], taken: Collection[str] = ()
) -> None:
    """Publish the values of a validation or test, and add them to its results. None stands for the only loader."""
    results = []
    for loader in sorted_loaders(by_loader):
        values = {with_loader_suffix(trainer, name, loader): value for name, value in by_loader[loader].items()}
        results.append(publish(trainer, values, taken))
    lightning.add_evaluation_results(trainer, results)


def dataset_name(trainer: Trainer, loader: int | None) -> str | None:
    """Return the name of a validation or test set. It has one if the DataModule was given a dict."""
    if not (trainer.evaluating or trainer.sanity_checking):
        return None
    loaders = lightning.loaders_of(trainer)
    if not loaders or (loader is None and len(loaders) > 1):
        return None
    found = loaders[loader or 0]
    return found.name if isinstance(found, Loader) else None


def with_loader_suffix(trainer: Trainer, name: str, loader: int | None) -> str:
    """Return a logged name with its dataset's name appended, or else its loader's index if there are several."""
    if (loader is not None or name.startswith(("val_", "test_"))) and (own := dataset_name(trainer, loader)):
        return f"{name}/{own}"
    return name if loader is None else f"{name}/dataloader_idx_{loader}"


def sorted_loaders(loaders: Iterable[int | None]) -> list[int | None]:
    return sorted(loaders, key=lambda index: index or 0)

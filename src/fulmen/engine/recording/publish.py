"""Where recorded values go: callbacks, the progress bar and the loggers."""

from collections.abc import Collection, Iterable, Mapping

import torch
from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen.engine.glue import ResumableLoader


def publish(trainer: Trainer, values: Mapping[str, float], taken: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """Show values to callbacks and the bar, and return them for the loggers. `self.log` keeps its names."""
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
    """The same at the end of a pass, which also returns them and logs them. None is the only loader."""
    results = []
    for loader in in_order(by_loader):
        values = {with_loader(trainer, name, loader): value for name, value in by_loader[loader].items()}
        results.append(publish(trainer, values, taken))
    lightning.add_evaluation_results(trainer, results)


def set_name(trainer: Trainer, loader: int | None) -> str | None:
    """That of a validation or test set, if the DataModule was given a dict."""
    loaders = lightning.loaders_of(trainer) if trainer.evaluating or trainer.sanity_checking else []
    found = loaders[loader or 0] if len(loaders) == 1 or (loaders and loader is not None) else None
    return found.name if isinstance(found, ResumableLoader) else None


def with_loader(trainer: Trainer, name: str, loader: int | None) -> str:
    if (loader is not None or name.startswith(("val_", "test_"))) and (own := set_name(trainer, loader)):
        return f"{name}/{own}"
    return name if loader is None else f"{name}/dataloader_idx_{loader}"


def in_order(loaders: Iterable[int | None]) -> list[int | None]:
    return sorted(loaders, key=lambda index: index or 0)

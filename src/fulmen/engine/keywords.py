"""This file checks on the keywords that a Module is built with, and on its Trainer's."""

import inspect
from collections.abc import Mapping

from lightning.pytorch import Trainer
from torch import nn

from fulmen._support import config
from fulmen._support.names import nearest

KEYWORDS = ("forward", "optim", "metrics", "hparams", "micro_batch_size", "on_nonfinite", "parallelize")
_SETTABLE = ("example_input_array", "strict_loading")
_LOOK_LIKE_OPTIM = ("lr", "learning_rate", "weight_decay", "optimizer", "scheduler")


def check_attribute(module: nn.Module, name: str, value: object) -> None:
    """Refuse a keyword that hides an attribute, looks like a misspelt setting, or has unregistered weights."""
    existing = inspect.getattr_static(type(module), name, None)
    is_taken = hasattr(existing, "__get__") or name in vars(module) or name in dict(module.named_children())
    if is_taken and name not in _SETTABLE:
        raise ValueError(f"{name}: would hide the Module's own {name!r}. Choose another name, such as my_{name}.")
    is_config = isinstance(value, Mapping) and not isinstance(value, nn.Module)
    if is_config and (meant := nearest(name, KEYWORDS, cutoff=0.7)):
        raise ValueError(f"{name}: unknown keyword. Did you mean {meant!r}? If not, choose a name less like it.")
    if isinstance(value, str | int) and (meant := nearest(name, ("micro_batch_size", "on_nonfinite"), cutoff=0.85)):
        raise ValueError(f"{name}: unknown keyword. Did you mean {meant!r}?")
    if not isinstance(value, Mapping | list | tuple):
        return
    members = value.values() if isinstance(value, Mapping) else value
    tensors = [p for m in members for p in (m.parameters() if isinstance(m, nn.Module) else [m])]
    if any(isinstance(tensor, nn.Parameter) and tensor.requires_grad for tensor in tensors):
        container = "ModuleDict or ParameterDict" if isinstance(value, Mapping) else "ModuleList or ParameterList"
        raise ValueError(f"{name}: weights in a plain container are not trained or saved. Use torch.nn.{container}.")


def check_trainer(trainer: Trainer) -> None:
    """Check the Trainer's counts that Lightning takes unchecked."""
    trainer.accumulate_grad_batches = config.whole_number(trainer.accumulate_grad_batches, "accumulate_grad_batches")
    for name in ("max_epochs", "max_steps"):
        config.optional_count(getattr(trainer, name), name, minimum=-1)


def refuse_stray_settings(module: nn.Module) -> None:
    """Refuse attributes such as `lr`, which have no effect on a module that trains with the default `optim`."""
    for name in _LOOK_LIKE_OPTIM:
        if vars(module).get(name) is not None:
            raise ValueError(
                f"{name} is only an attribute, and training would use the default: AdamW at 1e-3 with a cosine "
                "schedule. Settings go in optim: {'optimizer': {'type': 'AdamW', 'lr': ...}, 'scheduler': ...}. If "
                "that default is meant, pass optim='AdamW'."
            )

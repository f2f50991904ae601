"""This file runs every probe on copies, and reports what they found."""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from prettytable import PrettyTable

from fulmen._support import rng
from fulmen.checking import samples, splitting
from fulmen.checking.samples import NotChecked
from fulmen.checking.trial import Trial
from fulmen.engine.meta_weights import MetaWeights, has_meta_tensors
from fulmen.engine.plain_module import as_lightning_module
from fulmen.run import noise
from fulmen.run.fit import data_arguments, parse_fit_options


@dataclass(frozen=True)
class Report:
    """`Report` holds what `fulmen.check` has found."""

    findings: list[str]
    """Each names a cause and its fix."""
    not_checked: list[str]
    """Each names a probe that could not run, and why."""
    ok: bool
    """Whether nothing was found, the module could be trained, and no probe failed with an exception."""


def check(module: LightningModule, data: Any = None, **fit_options: Any) -> Report:
    """Try fulmen's promises on your own code, and print a table. It runs on copies and a few batches.

    It trains six steps of one epoch, saves and resumes in memory, validates, and compares a batch's gradient with that
    of its halves. So it finds:
        - all that a run refuses, values that are not finite, and networks that train in eval mode;
        - parameters that get no gradient (in a transformers model, only if that is most of them);
        - state that training changes and no checkpoint has;
        - a validation that changes weights, or attributes that a run would not put back;
        - a loss that is not a mean over `num_items`;
        - samples that see each other, through BatchNorm or in the loss, and how far a split moves the gradient;
        - a stream or loader whose `state_dict` does not resume it.

    The report has `ok`, `findings` and `not_checked`. Read the last too: a module that cannot be copied, data that
    reading would use up, or a forward that draws noise keeps some of these from being tried. It needs memory for up to
    three copies of the module, one with optimizer state. State outside the module is neither copied nor seen.

    Args:
        module: Any LightningModule. It is left as it was, as are the data, the random generators and the disk.
        data: A DataModule of any kind, or a training loader. None takes the module's own loaders.
        **fit_options: As for `fulmen.fit`, so one dict can serve both. It uses one device of their accelerator, their
            precision and their `EMA`. Other callbacks, loggers and `prepare_data` stay out, as they may write files.

    Example:
        report = fulmen.check(module, data, precision="bf16-mixed")
        assert report.ok, report.findings
    """
    module = as_lightning_module(module)
    data_arguments(module, data, None)
    _, flags = parse_fit_options(fit_options.pop("run_dir", "."), fit_options)
    data = module if data is None else data
    batches = functools.cache(functools.partial(samples.first_batches, data, functools.partial(_copy, module)))
    trial = Trial(functools.partial(_copy, module), batches, flags)

    def halves() -> Iterable[str]:
        ready = trial.ready_copy()
        if not ready.automatic_optimization:
            raise NotChecked("the module optimizes manually, so fulmen splits no batch")
        return splitting.compare_halves(ready, batches().train, data) if trial.has_optimizers else ()

    probes: dict[str, Callable[[], Iterable[str]]] = {
        "a few training steps": trial.train,
        "every parameter gets a gradient": trial.idle_parameters,
        "a checkpoint has all that training changes": trial.lost_state,
        "validation changes nothing": trial.validation_changes,
        "a batch equals its halves": halves,
        "the data's state_dict resumes it": lambda: samples.resumes(data, functools.partial(_copy, module)),
    }
    findings, not_checked, has_failed = list[str](), list[str](), False
    table = PrettyTable(["check", "result"], align="l", max_width=80)
    for name, probe in probes.items():
        try:
            with rng.left_as_found(), noise.silenced():
                rng.seed_all(0)
                found = list(probe())
            findings.extend(found)
            table.add_row([name, "\n".join(found) or "ok"])
        except Exception as error:  # noqa: BLE001  # The user's code may raise anything, and the other probes go on.
            reason = str(error) if isinstance(error, NotChecked) else f"{type(error).__name__}: {error}"
            has_failed |= probe == trial.train or not isinstance(error, NotChecked)
            not_checked.append(f"{name}: {reason}")
            table.add_row([name, f"not checked: {reason}"])
    print(table)
    return Report(findings, not_checked, ok=not (findings or has_failed))


def _copy(module: LightningModule) -> LightningModule:
    try:
        copied = copy.deepcopy(module)
    except (TypeError, RuntimeError, RecursionError, copy.Error) as error:
        raise NotChecked(f"the module cannot be copied ({error})") from error
    if has_meta_tensors(copied):
        MetaWeights(copied).materialize(torch.device("cpu"), 0, lambda *_: None)
    return copied

"""This file runs forward on a few rows outside the run, to see what it does. Nothing is left of it afterwards."""

import contextlib
import math
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from fulmen._support import lightning, rng
from fulmen._support.batch import duplicate, size_of
from fulmen._support.sharding import local_part
from fulmen.engine import rehearsal
from fulmen.engine.counting.calls import Call, CallWatcher
from fulmen.engine.counting.counter import Rule, rule_for
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.training import Training

_ELEMENTS = 1024  # Of each gradient, evenly spaced ones stand for all.
_FP16_SCALE = 256


class Reading(NamedTuple):
    """`Reading` holds what one phase has given."""

    losses: Sequence[Tensor]
    is_counted: bool  # Whether forward has returned `num_items` or a `GlobalLoss`.
    rows: float
    calls: Sequence[Call]
    rule: Rule | None  # The one that this forward suggests.
    has_drawn: bool  # Whether it has used one of the global generators.
    gradient: Tensor | None  # A sample of this rank's part of it.


def batch_of_first_rank(training: Training, data: Any) -> Any:
    """Return rank 0's data, or None if it cannot be sent. With it all ranks take the same path through forward."""
    if training.ranks.size == 1:
        return data
    message = None
    if not training.ranks.own:
        with contextlib.suppress(Exception):
            message = pickle.dumps(move_data_to_device(duplicate(data), "cpu"))
    message = training.ranks.broadcast(message, 0)
    return message and move_data_to_device(pickle.loads(message), training.module.device)


@contextlib.contextmanager
def trying(training: Training, *, keeps_parameters: bool) -> Iterator[None]:
    """Let forward be tried during the block, without leaving a trace."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(rehearsal.rehearsing(training, keeps_parameters=keeps_parameters))
        stack.enter_context(rehearsal.in_training_step(training))
        stack.enter_context(lightning.overriding(training.module, manual_backward=lambda *_, **__: None))
        yield


def calm(module: nn.Module, *, all_layers: bool) -> None:
    """Put dropout and BatchNorm in eval mode, or all layers. cuDNN's recurrent ones would then have no backward."""
    for layer in module.modules():
        is_known = isinstance(layer, _DropoutNd | _BatchNorm | nn.MultiheadAttention)
        if is_known or (all_layers and layer is not module):
            layer.training = layer.training and isinstance(layer, nn.RNNBase) and module.device.type == "cuda"


def outputs(training: Training, data: Any) -> Iterator[StepOutput]:
    """Run each phase on a copy of the data."""
    for phase in training.adapter.phases or (None,):
        with training.runner.as_in_forward():
            output = _forward(training, data, phase, seed=0)
        yield output


def read(training: Training, data: Any, *, seed: int = 0, in_32_bits: bool) -> list[Reading]:
    """Return each phase's losses, calls and gradient, without their graph. `in_32_bits` leaves autocast off."""
    readings, device = [], training.module.device
    has_doubtful_rows = training.runner.counter.has_doubtful_rows(data)
    for phase in training.adapter.phases or (None,):
        with contextlib.nullcontext() if in_32_bits else training.runner.as_in_forward(), CallWatcher() as watcher:
            output = _forward(training, data, phase, seed)
        after = _next_draws(device)
        losses, calls = list(output.losses.values()), watcher.calls
        samples = [_sample_of_gradient(training, loss) for loss in losses if loss.requires_grad]
        plain = {id(one): one.detach() for one in (*losses, *(call.result for call in calls))}
        rng.seed_on(device, rng.derive_seed("trial", seed))
        reading = Reading(
            losses=[plain[id(loss)] for loss in losses],
            is_counted=output.state.get("num_items") is not None or output.global_loss is not None,
            rows=output.num_items,
            calls=[call._replace(result=plain[id(call.result)]) for call in calls],
            rule=rule_for(losses[0], calls, has_doubtful_rows=has_doubtful_rows) if len(losses) == 1 else None,
            has_drawn=after != _next_draws(device),
            gradient=torch.cat(samples) if samples else None,
        )
        readings.append(reading)
    return readings


def _forward(training: Training, data: Any, phase: str | None, seed: int) -> StepOutput:
    rng.seed_on(training.module.device, rng.derive_seed("trial", seed))
    with training.runner.in_phase(phase):
        return training.adapter.read(training.adapter.call("fit", duplicate(data)), "fit", size_of(data), None)


def _next_draws(device: torch.device) -> tuple[float, ...]:
    return float(torch.rand(())), float(torch.rand((), device=device)), random.random(), np.random.random()


def _sample_of_gradient(training: Training, loss: Tensor) -> Tensor:
    """Return a vector whose products with others are about those of the whole gradients."""
    parameters = [parameter for parameter in training.module.parameters() if parameter.requires_grad]
    scale, samples = _FP16_SCALE if training.updater.scaler else 1, []
    for parameter, gradient in zip(parameters, rehearsal.gradients_of(parameters, loss * scale), strict=True):
        size = local_part(parameter).numel()
        stride = math.ceil(size / _ELEMENTS) | 1
        if gradient is None:
            samples.append(torch.zeros(len(range(0, size, stride)), dtype=torch.float64))
        else:
            picked = local_part(gradient).to_dense().flatten()[::stride].cpu()
            samples.append(picked.real.double() * math.sqrt(stride) / scale)
    return torch.cat(samples)

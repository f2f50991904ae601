"""Runs forward on a few rows outside the run, to see what it does. Nothing is left of it afterwards."""

import contextlib
import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.training import Training

_ELEMENTS = 1024  # Of each gradient, evenly spaced ones stand for all.
_FP16_SCALE = 256


class Reading(NamedTuple):
    """Holds what one phase has given."""

    losses: Sequence[Tensor]
    is_counted: bool  # Whether forward has returned `num_items` or a `GlobalLoss`.
    rows: float
    calls: Sequence[Call]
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
    """Inside, forward may be tried."""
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


def outputs(
    training: Training, data: Any, seed: int = 0, watchers: list[CallWatcher] | None = None
) -> Iterator[StepOutput]:
    """Run each phase on a copy of the data. With `watchers`, each phase has one, which is added to that list."""
    adapter, runner = training.adapter, training.runner
    for phase in adapter.phases or (None,):
        rng.seed_on(training.module.device, rng.derive_seed("trial", seed))
        with runner.in_phase(phase), runner.as_in_forward(), CallWatcher() as watcher:
            returned = adapter.call("fit", duplicate(data))
        if watchers is not None:
            watchers.append(watcher)
        yield adapter.read(returned, "fit", size_of(data), None)


def read(training: Training, data: Any, seed: int = 0) -> list[Reading]:
    """Return each phase's losses, calls and gradient, without their graph."""
    readings, watchers = [], list[CallWatcher]()
    for output in outputs(training, data, seed, watchers):
        losses = [loss for loss in output.losses.values() if loss.requires_grad]
        gradient = torch.cat([_sample_of_gradient(training, loss) for loss in losses]) if losses else None
        calls = watchers.pop().calls
        plain = {id(one): one.detach() for one in (*output.losses.values(), *(call.result for call in calls))}
        is_counted = output.state.get("num_items") is not None or output.global_loss is not None
        readings.append(
            Reading(
                [plain[id(loss)] for loss in output.losses.values()],
                is_counted,
                output.num_items,
                [call._replace(result=plain[id(call.result)]) for call in calls],
                gradient,
            )
        )
    return readings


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

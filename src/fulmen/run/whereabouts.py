"""This file tells from another thread where a rank's training stands, by its counters and its stack."""

import sys
import traceback
from types import FrameType
from typing import NamedTuple

from fulmen.engine.attribute_copy import INSTALLED
from fulmen.engine.engine import Engine
from fulmen.engine.fit_loop import FitLoop
from fulmen.engine.manual_step import ManualStep
from fulmen.engine.step import Step
from fulmen.engine.training_data import TrainingData
from fulmen.run.saving import Saver

READING = "waiting for its loader"
_VALIDATING = "in a validation"
_STAGES = {  # In the order in which they follow the start of a batch.
    FitLoop.begin_batch: "in the hooks before a batch",
    ManualStep.run_batch: "in its step",
    Step.run_batch: "in forward",
    Step._backward: "in backward",
    FitLoop.update: "in the update",
    FitLoop.end_batch: "in the hooks after a batch",
    FitLoop.validate: _VALIDATING,
    FitLoop.end_epoch: "at the end of an epoch",
    Saver.save: "saving a checkpoint",
    TrainingData._profiled: READING,
}
_BY_CODE = {function.__code__: (order, doing) for order, (function, doing) in enumerate(_STAGES.items())}
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")
_COLLECTIVES = ("torch.distributed.", "torch.nn.parallel.", "fulmen._support.ranks")


class Whereabouts(NamedTuple):
    """`Whereabouts` says where one rank is. It has only values that JSON keeps."""

    step: int
    order: list[int]  # It is smaller on a rank that is behind.
    doing: str
    line: str
    is_waiting: bool  # Whether it is in a collective.
    is_warming_up: bool  # Whether this is its first update, or the first batch of its first validation.
    is_compiling: bool


def position_of(engine: Engine) -> tuple[object, ...] | None:
    """Return something that changes with each batch of training or of a validation."""
    if (loop := engine.loop) is None:
        return None
    progress = loop.progress
    return progress.logger_step, progress.epoch, progress.is_validated, loop.training.last_batch, engine.evaluator.place


def whereabouts_of(engine: Engine, thread: int) -> Whereabouts | None:
    """Return where the thread that trains is, or None if it is not in the loop."""
    loop, frame = engine.loop, sys._current_frames().get(thread)
    if loop is None or frame is None:
        return None
    stack = list(traceback.walk_stack(frame))  # The innermost frame comes first.
    stages = [_BY_CODE[one.f_code] for one, _ in stack if one.f_code in _BY_CODE]
    is_validating = any(doing == _VALIDATING for _, doing in stages)
    stage, doing = next((one for one in stages if not is_validating or one[1] == _VALIDATING), (-1, "in the loop"))
    epoch, _, index = loop.training.last_batch or (-1, 0, 0)
    is_waiting = _module_of(frame).startswith(_COLLECTIVES)
    order = [epoch, index, stage, *(reversed(engine.evaluator.place) if is_validating else ()), is_waiting]
    is_first = not (loop.has_validated or any(engine.evaluator.place)) if is_validating else not loop.has_updated
    is_compiling = any(_module_of(one).startswith(_COMPILERS) for one, _ in stack)
    is_warming_up = is_first and doing != READING
    return Whereabouts(loop.progress.step, order, doing, _line_of(stack), is_waiting, is_warming_up, is_compiling)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _line_of(stack: list[tuple[FrameType, int]]) -> str:
    """Describe the innermost line of the user's own code within the loop, and the library's line that it has led to."""
    own = stack[0]
    for frame, line in stack:
        if frame.f_code is FitLoop.run.__code__:
            break
        if not (
            frame.f_code.co_filename.startswith((*INSTALLED, "<frozen")) or _module_of(frame).startswith("fulmen.")
        ):
            own = (frame, line)
            break
    lines = traceback.StackSummary.extract(iter(dict.fromkeys([own, stack[0]])))
    return ", inside ".join(f"{one.filename}:{one.lineno} in {one.name} ({one.line})" for one in lines)

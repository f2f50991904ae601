"""This file goes through the passes of one batch, and joins what they give."""

import contextlib
from collections.abc import Iterator

from lightning.pytorch import Trainer

from fulmen._support import lightning
from fulmen._support.ranks import Ranks
from fulmen.engine.batch import Batch, Pass
from fulmen.engine.forward.joining import join_outputs
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.forward.pass_buffers import PassBuffers
from fulmen.engine.forward.runner import ForwardRunner

_SMALL_KEYS = ("loss", "log", "num_items")
_OWN_MODULES = ("lightning.", "fulmen.engine.", "fulmen.run.", "fulmen.module")  # Their hooks read no other keys.


class PassOutputs:
    """`PassOutputs` collects the outputs of a batch's passes."""

    def __init__(self, *, keeps_states: bool) -> None:
        """Without `keeps_states` only the small keys stay, since all passes' logits might not fit in memory."""
        self._keeps_states = keeps_states
        self._outputs: list[StepOutput] = []
        self._sizes: list[int] = []
        self._is_in_passes = False

    def add(self, batch: Batch, one: Pass, output: StepOutput) -> None:
        self._is_in_passes = batch.is_in_passes
        if batch.is_in_passes:
            state = {key: value for key, value in output.state.items() if self._keeps_states or key in _SMALL_KEYS}
            output = StepOutput(state, output.losses, output.num_items, items_on_device=output.items_on_device)
            one.state |= state
        if not (self._outputs and one.is_filler):
            self._outputs.append(output)
            self._sizes.append(one.size if batch.is_in_passes else 1)

    def joined(self) -> StepOutput:
        if not self._outputs:
            return StepOutput({"num_items": 0}, {}, 0)
        return join_outputs(self._outputs, self._sizes) if self._is_in_passes else self._outputs[0]


def has_reader(trainer: Trainer) -> bool:
    """Say whether any code of the user's, or a callback such as a probe, gets the state of this stage's batches."""
    stage = "train" if trainer.training else "test" if trainer.testing else "validation"
    module = trainer.lightning_module
    hooks = [getattr(owner, f"on_{stage}_batch_end") for owner in (module, *lightning.callbacks_of(trainer))]
    if not trainer.training:
        hooks.append(getattr(module, f"{stage}_step"))
    return not all(str(getattr(hook, "__module__", None)).startswith(_OWN_MODULES) for hook in hooks)


def around_passes(
    batch: Batch, runner: ForwardRunner, buffers: PassBuffers | None, log_ranks: Ranks | None
) -> contextlib.AbstractContextManager[Iterator[Pass]]:
    """Return a context that gives the batch's passes, each after its buffers have been set.

    `self.log` gets one value for all of them at the end. With `log_ranks` that spans all ranks, and is a collective.
    """
    runner.batch_index = batch.index
    if not batch.is_in_passes:
        return contextlib.nullcontext(iter(batch.passes))
    return _around_several(batch, runner, buffers, log_ranks)


@contextlib.contextmanager
def _around_several(
    batch: Batch, runner: ForwardRunner, buffers: PassBuffers | None, log_ranks: Ranks | None
) -> Iterator[Iterator[Pass]]:
    with runner.user_log.holding(runner.module, log_ranks):
        yield buffers.around(batch.passes, has_samples=batch.has_samples) if buffers else iter(batch.passes)

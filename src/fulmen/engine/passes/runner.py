"""Running a function on each of a rank's passes, with the draws and buffers that the pass has on any rank."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from fulmen._support import lightning, rng
from fulmen._support.batch import size_of
from fulmen._support.ranks import Ranks
from fulmen.engine.base import ModuleBase
from fulmen.engine.forward.joining import join_outputs
from fulmen.engine.forward.output import StepOutput
from fulmen.engine.passes.buffers import PassBuffers
from fulmen.engine.passes.delivery import Pass
from fulmen.engine.recording.user_log import UserLog

_SMALL = ("loss", "log", "num_items")
_NO_READERS = ("lightning.", "fulmen.engine.", "fulmen.run.", "fulmen.module")


class PassRunner:
    """The passes of one batch."""

    def __init__(self, module: ModuleBase, user_log: UserLog, ranks: Ranks, passes: list[Pass], seed: int) -> None:
        self.module, self.user_log, self.ranks = module, user_log, ranks
        self.passes = passes
        self.seed = seed
        self._states: list[dict[str, Any]] = [{} for _ in passes]
        self._keeps_states = _has_reader(module.trainer)

    def run(
        self, function: Callable[[int, Pass], StepOutput], buffers: PassBuffers | None, *, shares_log: bool
    ) -> StepOutput:
        """The outputs, joined. `function` gets each pass and its place on this rank.

        `shares_log`: `self.log` gets the value over all ranks' passes, which makes this a collective.
        """
        module, passes, outputs, calls = self.module, self.passes, [], []
        places = buffers.around(len(passes), has_samples=not passes[0].is_filler) if buffers else range(len(passes))
        for place in places:
            one = passes[place]
            rng.seed_on(module.device, rng.derive_seed(self.seed, module._phase, one.number))
            with self.user_log.held_back() as logged:
                output = self._kept(function(place, one))
            self._states[place] |= output.state
            if not (place and one.is_filler):
                outputs.append(output)
                calls.append((logged, 0 if one.is_filler else size_of(one.batch) or 1))
        rng.seed_on(module.device, rng.derive_seed(self.seed, module._phase, "after"))  # For optimizers and hooks.
        if shares_log:
            self.user_log.release_on_all_ranks(module, calls, self.ranks)
        else:
            self.user_log.release(module, calls)
        return outputs[0] if len(outputs) == 1 else join_outputs(outputs, [size for _, size in calls])

    def _kept(self, output: StepOutput) -> StepOutput:
        """Unless someone reads it, a state is dropped: all passes' logits might not fit in memory."""
        state = {key: one for key, one in output.state.items() if self._keeps_states or key in _SMALL}
        return StepOutput(state, output.losses, output.num_items)

    def count_samples(self) -> int:
        return sum(size_of(one.batch) or 1 for one in self.passes if not one.is_filler)

    def with_states(self) -> Iterator[tuple[Pass, dict[str, Any]]]:
        """For a callback that works on one pass at a time."""
        return zip(self.passes, self._states, strict=True)


def _has_reader(trainer: Trainer) -> bool:
    stage = "train" if trainer.training else "test" if trainer.testing else "validation"
    module = trainer.lightning_module
    hooks = [getattr(owner, f"on_{stage}_batch_end") for owner in (module, *lightning.callbacks_of(trainer))]
    hooks.append(getattr(module, "training_step" if trainer.training else f"{stage}_step"))
    return not all(str(getattr(hook, "__module__", None)).startswith(_NO_READERS) for hook in hooks)

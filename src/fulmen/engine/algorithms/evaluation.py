"""A batch that nothing learns from. Each phase runs once, and a `GlobalLoss` spans this batch on all ranks."""

from typing import Any

from fulmen._support.batch import duplicate
from fulmen._support.ranks import Ranks
from fulmen.engine.algorithms.arguments import read_arguments
from fulmen.engine.algorithms.whole_batch import WholeBatch
from fulmen.engine.forward.global_loss import GlobalLoss
from fulmen.engine.forward.micro_batches import Learner, MicroBatcher
from fulmen.engine.forward.output import StepOutput, with_result
from fulmen.engine.forward.phases import merged


def evaluate(batcher: MicroBatcher, ranks: Ranks, batch: Any, index: int, is_filler: bool) -> StepOutput:
    outputs = []
    for phase in batcher.module._phases or (None,):
        with batcher.in_phase(phase):
            outputs.append(_run(batcher, ranks, duplicate(batch) if phase else batch, index, is_filler))
    return merged(outputs)


def _run(batcher: MicroBatcher, ranks: Ranks, batch: Any, index: int, is_filler: bool) -> StepOutput:
    if batcher.stage == "predict":
        return batcher.run(batch, is_filler=is_filler)
    parts, losses = [], list[GlobalLoss]()

    def note(output: StepOutput, *_: object) -> None:
        if (loss := output.global_loss) is not None:
            part = batcher.current
            parts.append(read_arguments(loss, part.batch, 0, part.size, output.num_items, part.is_weightless))
            losses[:] = [loss]

    def restart(batch: Any) -> Any:
        parts.clear()
        return batch

    output = batcher.run(batch, Learner(None, note, list, restart=restart), is_filler=is_filler)
    phase, is_global = batcher.module._phase, bool(parts)
    if batcher.ranks_are_in_step and phase not in batcher.phases_with_loss:  # One rank's forward may give None.
        are_global, have_loss = zip(*ranks.exchange((is_global, is_global or bool(output.losses))), strict=True)
        batcher.phases_with_loss.update([phase] * any(have_loss))
        is_global = any(are_global)
    if not (is_global or phase in batcher.global_phases):
        return output
    batcher.global_phases.add(phase)
    whole = WholeBatch(parts, batcher.module, ranks)
    if not whole.num_items:
        return output
    return with_result(output, batcher.named(whole.evaluate(losses[0] if losses else None, index)))

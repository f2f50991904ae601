"""This file puts a pretrained model back in eval mode if it only teaches.

Nothing but the gradient tells it from a student.
"""

import contextlib

from fulmen.engine import rehearsal
from fulmen.engine.batch import Batch
from fulmen.engine.counting import trial
from fulmen.engine.global_loss.arguments import losses_of
from fulmen.engine.training import Training


def find_teachers(training: Training, batch: Batch) -> None:
    """Try a step, and call `eval` on each woken model that runs and gets no gradient. All ranks must call this."""
    module, models = training.module, [model for model in training.setup.woken if model.training]
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not models or set(map(id, parameters)) <= set(map(id, models[0].parameters())):
        return
    data = trial.batch_of_first_rank(training, batch.passes[0].data if batch.has_samples else None)
    called, reached = set[int](), set[int]()
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        stack.enter_context(trial.trying(training, keeps_parameters=True))
        for number, model in enumerate(models):
            for layer in (model, *model.children()):
                stack.callback(layer.register_forward_pre_hook(lambda *_, number=number: called.add(number)).remove)
        for output in trial.outputs(training, training.runner.splitter.first_rows_of(data)):
            for loss in losses_of(output):
                gradients = rehearsal.gradients_of(parameters, loss)
                reached |= {id(one) for one, found in zip(parameters, gradients, strict=True) if found is not None}
    idle = [number for number in called if reached and not reached & set(map(id, models[number].parameters()))]
    for number in training.ranks.exchange(idle)[0]:
        models[number].eval()

"""This package builds optimizers and schedulers from the config that `Module(optim=...)` takes. It knows no Trainer.

A *form* names one optimizer or scheduler, with its arguments. An *entry* holds an optimizer's form together with its
scheduler, clipping and parameters. `optim` is a form, an entry, or `{name: entry}`. A single optimizer is named
"default". A `DictConfig` works as a dict does, and "1e-3" counts as a number. A misspelt key is refused.

A form is any of these:
    - A name in any letter case, or a dotted path: "adamw", "LARS", "my_package.Lion".
    - A dict, such as `{"type": "SGD", "lr": 0.1}`. Inside an entry, one without "type" means AdamW or the cosine.
    - A Hydra node, such as `{"_target_": "torch.optim.SGD", "lr": 0.1}`.
    - A class, a `partial` or another callable. It gets `(params)`, or for a scheduler `(optimizer)` or
      `(optimizer, module)`.

An optimizer's dict also takes `exclude_bias_norm`. That turns weight decay, and LARS's scaling, off for biases, norm
layers and every other parameter with at most one axis, whatever their group says.

Adam, AdamW, SGD and Adagrad get torch's fused kernels unless you set `fused` or `foreach`. The exceptions are sparse
embeddings, Adagrad off the CPU, and SGD on 16-bit CPU parameters, where torch 2.13's kernel gives wrong results.

An entry has these keys:
    optimizer: A form. The default is AdamW.
    scheduler: A form, or None for a constant rate. The default is a cosine over the run. It is a constant rate if the
        run has no known length, or if the optimizer has no rate or is schedule-free.
    interval: The scheduler steps at each "step" of this optimizer (the default), or each "epoch".
    scheduler_frequency: The scheduler steps once in this many intervals.
    monitor: The value that `ReduceLROnPlateau` watches, here or in the scheduler's dict. The default is "val_loss".
    frequency: The optimizer steps once in this many accumulation windows and at the epoch's end, on the mean gradient
        since it last did.
    gradient_clip_val, gradient_clip_algorithm: These clip this optimizer's parameters. The defaults are the Trainer's,
        and 0 turns clipping off.
    closure: Whether `step` gets a closure. By default it does if it requires one, as LBFGS does. The closure runs all
        of the update's batches again, leaves the clipped mean gradient, and returns the mean loss. Logs and hooks see
        only the first evaluation. If a later one is not finite, the weights are put back, the update counts as skipped,
        and LBFGS forgets its history.
    modules: The entry accepts parameters below a module whose qualified name this regex `re.match`es.
    include, exclude: It accepts parameters in whose name this regex is, or is not, found by `re.search`.
    ndim: It accepts parameters with this many axes.
    filter: It accepts parameters for which `filter(name, parameter)` is true.
    groups: A list of parameter groups. Each has some of the five selectors above, and then any setting of the
        optimizer, an `lr_scale`, or a `name` for the logs. A parameter goes to the first group that accepts it.
    layer_decay: `{"layers": regex, "rate": number}`, where the regex captures a layer's number. The top layer, and all
        that is registered after it, trains at `lr`, and each layer below at `rate` times the one above. What is
        registered before the first layer trains one step below that. The result multiplies with `lr_scale`, and both
        scale the whole schedule, also its floor.

A list may stand for any selector's regex. An entry accepts a parameter if all its selectors do. If several entries do,
the first with `include`, `ndim` or `filter` wins. Otherwise the one whose `modules` match starts deepest in the tree
wins, and at a tie the longer match. Then comes the first with only `exclude`, and last the first with no selector.

A tied parameter has one owner, and the regexes see all its names. `_orig_mod` is never part of a name. Frozen
parameters keep their owner, so they can be unfrozen later. A regex that matches nothing, and an entry or group that
gets nothing, are errors. Trainable parameters that nobody gets are named in a warning.

Any scheduler's dict takes a `warmup`: a whole number of intervals, or a share of the run below 1. Step k of a warmup of
W runs at (k + 1) / W of the rate, and the scheduler starts after it. With T for how often the scheduler would step in
the run, less the warmup, these are the defaults:
    CosineAnnealingLR: `T_max=T`.
    OneCycleLR: `total_steps=T`, and `max_lr` is each group's rate.
    LinearLR: `start_factor=1, end_factor=0, total_iters=T`. If you give only a `start_factor` below 1, it ends at 1.
    PolynomialLR: `total_iters=T`.
    WarmupStableDecay: `total_steps=T, decay=0.2`.
    StepLR: `step_size=30, gamma=0.1`.
    ExponentialLR: `gamma=0.9`.
    ConstantLR: `factor=1`.
    ReduceLROnPlateau: `patience=10, factor=0.1`, and `mode="max"` for a declared metric that is `higher_is_better`. It
        steps at each validation after the warmup, or each epoch if it watches a training value.

A schedule with an inferred length moves on even if its optimizer had no gradient, so that it still ends with the run,
and then stays at its last value. If you gave the length, it counts only the optimizer's real steps. Neither moves in a
skipped update. For a stream, T is known only from `max_steps` or a whole number in `limit_train_batches`. Schedulers
are built as training starts, so `trainer.lr_scheduler_configs` has them from `on_train_start` on.

A schedule-free optimizer, which has `train()` and `eval()`, keeps other weights for evaluation than it trains.
Validation's steps, a checkpoint's `state_dict` and the final weights have those. All other hooks and an `EMA` see
training's, except inside `Context.evaluation_weights`. It must be a `torch.optim.Optimizer`, which
`ScheduleFreeWrapper` is not.

Example:
    optim = {
        "matrices": {"optimizer": {"type": "Muon", "lr": 0.02}, "ndim": 2, "exclude": "head"},
        "rest": {"optimizer": "AdamW", "scheduler": {"type": "LinearLR", "warmup": 100}},
    }
"""

from fulmen.optim.lars import LARS
from fulmen.optim.optimizers import create_optimizer
from fulmen.optim.schedulers import create_scheduler
from fulmen.optim.warmup import WarmupStableDecay

__all__ = ["LARS", "WarmupStableDecay", "create_optimizer", "create_scheduler"]

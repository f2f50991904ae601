"""`EMA` keeps an exponential moving average of a network's weights: a teacher, or weights to evaluate and export."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from fulmen._support import config, lightning
from fulmen._support.names import did_you_mean, listing, uncompiled
from fulmen._support.ranks import Ranks
from fulmen._support.sharding import is_sharded, local_part, sharded_like
from fulmen.callbacks._shared import averaging
from fulmen.callbacks._shared.ramp import GivenRamp, Ramp
from fulmen.callbacks._shared.spectral_norm import SpectralNorm, spectral_norms
from fulmen.checkpoint.frozen import fingerprint
from fulmen.checkpoint.owned import AVERAGE_OF, Held
from fulmen.engine.callback import Callback, Context, Update
from fulmen.optim.optimizers import parameters_of


class EMA(Callback):
    """An EMA keeps a moving average of a network's weights. It moves each time an optimizer of those weights steps.

    With `source` alone, the average is the run's result: validation, `test`, `predict` and the final weights use it.
    Your hooks see it in an evaluation's steps and its batch and epoch hooks, and in `on_validation_start` of the module
    and of later callbacks. Everywhere else they see the trained weights, also in `on_validation_end` and `on_metrics`.
    A further `fit` goes on from the trained weights. To hold the average back, override `on_after_update`.

    The average is kept in at least 32 bits, and a 16-bit target is rounded from that. Real and complex tensors are
    averaged. Integers, bools, sparse buffers, floats of 8 bits, frozen quantized weights, and a mask's infinities and
    NaNs are copied. A buffer that forward fills or resizes starts again from its new values. A spectral norm gets the
    singular vectors of the averaged weights.

    Args:
        source: The name of a network on the module.
        target: The name of another of the same shape, which then holds the average, as a teacher. It is frozen, and
            starts each new run as a copy of the source.
        decay: A number, `(start, end)` for a cosine ramp over the run, or a function `(step, total_steps)`.
        name: This makes it a spare average, which is kept and saved, but unused until you call `copy_to` or `applied`.

    Example:
        ema = fulmen.callbacks.EMA("net", decay=0.999)
        fulmen.fit(module, data, max_epochs=10, callbacks=[ema])
    """

    def __init__(
        self,
        source: str,
        target: str | None = None,
        decay: float | Sequence[float] | Callable[[int, int | None], float] = 0.999,
        *,
        name: str | None = None,
    ) -> None:
        if not isinstance(source, str) or not isinstance(target, str | None):
            raise ValueError("EMA: source and target are names of the module's networks, as in EMA('net').")
        if name is not None and (target is not None or not str(name)):
            raise ValueError("EMA.name: names a further average without a target. A target is known by its own name.")
        self.source = source
        self.target = target
        self.average_name = None if name is None else str(name)
        self._decay = _parse_decay(decay, f"{self.state_key}.decay")
        self._optimizers: set[str] = set()  # Those that train the source.
        self._has_begun = False
        self._follower: averaging.Follower | None = None  # There is one while training, once the averages exist.
        self._networks: list[nn.Module] = []
        self._layout: list[object] = []  # Of the networks, when the follower was made.
        self._finite: set[Tensor] | None = None
        self._wide: dict[str, Tensor] = {}  # By name: the averages that a narrow target is rounded from.
        self._rounded: list[averaging.Pair] = []
        self._spectral_norms: list[SpectralNorm] = []
        self._aside: dict[str, tuple[object, Tensor]] = {}  # After a fit: each live weight, with its average's hash.

    @property
    def state_key(self) -> str:
        return f"EMA({self.source!r}, {self.target!r}{f', name={self.average_name!r}' if self.average_name else ''})"

    def state_dict(self) -> dict[str, Any]:
        return {"has_begun": self._has_begun}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_begun = state["has_begun"]

    def copy_to(self, module: LightningModule) -> None:
        """Put the average in place of the source's weights for good, as `fulmen.fit` does at its end.

        Args:
            module: The one that this callback has averaged.
        """
        averaging.copy([(live, average) for average, live in self._paired(module)])

    @contextlib.contextmanager
    def applied(self, module: LightningModule) -> Iterator[None]:
        """Inside this context the source has the average's weights, and afterwards its own again, to the bit.

        Args:
            module: The one that this callback has averaged. Before its first update, it is left as it is.
        """
        pairs = self._paired(module)
        backup = [(live, local_part(live).detach().to("cpu", copy=True)) for _, live in pairs]
        averaging.copy([(live, average) for average, live in pairs])
        try:
            yield
        finally:
            averaging.copy(backup)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        self._has_begun &= not lightning.is_fresh_fit(trainer, stage)
        if stage == "fit":
            if self._has_begun:  # The same run goes on, from its live weights.
                tensors = self._source_tensors(module)
                averaging.copy([(tensors[name], live) for name, live in self._live_weights(module).items()])
            self._aside = {}
        written = f"{self.target or self.source}."
        for other in [c for c in lightning.callbacks_of(trainer) if isinstance(c, EMA) and c is not self]:
            if other.average_name != self.average_name:
                continue
            is_inside = f"{other.target or other.source}.".startswith(written)
            if is_inside and (self.target is None) == (other.target is None):
                raise ValueError(f"{self.state_key} and {other.state_key} stand for the same weights. Keep one.")
        source = self._network(module, self.source)
        if self.target is not None:
            target = self._network(module, self.target)
            self._check_alike(_tensors_of(source), _tensors_of(target))
            for parameter in set(target.parameters()) - set(source.parameters()):
                parameter.requires_grad_(False)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        context, weights = Context(module), set(self._network(module, self.source).parameters())
        self._decay.measure(context.total_steps)
        owners = {name for name, one in context.optimizers.items() if weights.intersection(parameters_of(one))}
        self._optimizers = owners or set(context.optimizers)  # Forward or another EMA may be what changes it.
        self._forget_tensors()
        if self.target is None and not self._has_begun:
            self._held(module).tensors = {}
        if not self._has_begun:
            averaging.copy(self._paired(module))
        if self.target is not None or self._held(module).tensors:
            self._bind(module, is_new=not self._has_begun)
        self._has_begun = True

    def _bind(self, module: LightningModule, *, is_new: bool) -> averaging.Follower:
        """Find the tensors to follow. `is_new` says that the averages have just been copied from the source."""
        source = self._network(module, self.source)
        pairs = self._paired(module) if self.target is None else self._with_wide_target(module, is_new=is_new)
        averages = {live: average for average, live in pairs}
        self._spectral_norms = [
            SpectralNorm(averages[norm.weight], averages[norm.u], averages[norm.v], norm.dim)
            for norm in spectral_norms(source)
            if all(tensor in averages for tensor in norm[:3])
        ]
        if is_new:
            for norm in self._spectral_norms:
                norm.iterate(50)
        if self._finite is None:
            self._finite = averaging.surely_finite(source)
        vectors = {vector for norm in self._spectral_norms for vector in (norm.u, norm.v)}
        self._follower = averaging.Follower([pair for pair in pairs if pair[0] not in vectors], self._finite)
        self._networks = [self._network(module, name) for name in (self.source, self.target) if name]
        self._layout = _layout_of(self._networks)
        return self._follower

    def _with_wide_target(self, module: LightningModule, *, is_new: bool) -> list[averaging.Pair]:
        """Return the pairs, with an average of 32 bits in place of each narrow tensor of the target."""
        held = Context(module).callbacks_modules.held(f"wide_{self.target}".replace(".", "/"))
        saved = {} if is_new or self._follower else held.tensors
        held.tensors, self._rounded, pairs = {}, [], []
        for index, (name, (target, live)) in enumerate(self._paired_with_target(module).items()):
            if not (averaging.is_narrow(target) or (averaging.is_narrow(live) and not averaging.is_plain(target))):
                pairs.append((target, live))
                continue
            wide = saved.get(f"{index}", self._wide.get(name))
            if wide is None or wide.shape != target.shape:
                wide = averaging.widened(target)
            held.tensors[f"{index}"] = self._wide[name] = wide = sharded_like(target, wide).to(target.device)
            self._rounded.append((target, wide))
            pairs.append((wide, live))
        return pairs

    def on_after_update(self, context: Context, update: Update) -> None:
        module, follower = context.module, self._follower
        if self._optimizers.isdisjoint(update.stepped):
            return
        if follower is None:
            tensors = self._source_tensors(module).items()
            self._held(module).tensors = {name.replace(".", "/"): averaging.new_average(one) for name, one in tensors}
            self._bind(module, is_new=True)
            return
        if _layout_of(self._networks) != self._layout:
            follower = self._bind(module, is_new=False)
        follower.step(1 - self._decay.at(update.step))
        for norm in self._spectral_norms:  # The average's own singular vectors, not the average of the live ones.
            norm.iterate(5)
        averaging.copy(self._rounded)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._forget_tensors()

    def _forget_tensors(self) -> None:
        self._follower = self._finite = None
        self._networks, self._wide, self._rounded, self._spectral_norms = [], {}, [], []

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Under the stock Trainer, leave the module with the weights that were scored, as `fulmen.fit` does."""
        if self.target is not None or self.average_name is not None or Context(module).run_dir is not None:
            return
        tensors = self._source_tensors(module)
        live = {name: local_part(tensor).detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        self.copy_to(module)
        self._aside = {name: (fingerprint(local_part(tensor)), live[name]) for name, tensor in tensors.items()}

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Save the live weights also after the fit, when the module has the average."""
        weights, live = checkpoint["state_dict"], self._live_weights(module)
        for name, tensor in weights.items():
            if uncompiled(name) in live and not is_sharded(tensor):
                weights[name] = live[uncompiled(name)]

    def _live_weights(self, module: LightningModule) -> dict[str, Tensor]:
        """Return what `on_fit_end` has set aside, unless the user has since given the module other weights."""
        tensors = self._source_tensors(module) if self._aside else {}
        if any(
            name not in tensors or fingerprint(local_part(tensors[name])) != mark
            for name, (mark, _) in self._aside.items()
        ):
            return {}
        return {name: live for name, (_, live) in self._aside.items()}

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.target is None and self.average_name is None:
            buffers = [
                averaging.writable(tensor, tensor)[0]
                for average, live in self._paired(module)
                for tensor in (average, live)
                if averaging.is_plain(live) and not isinstance(live, nn.Parameter)
            ]
            Ranks(trainer.world_size).copy_from_first(buffers)  # Under DDP each rank has its own statistics.
            Context(module).during_evaluation(self.applied(module))

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_start(trainer, module)

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_start(trainer, module)

    def _paired(self, module: LightningModule) -> list[tuple[Tensor, Tensor]]:
        """Return each average with its live tensor, once for a tied weight. The list is empty until averages exist."""
        if self.target is not None:
            return list(self._paired_with_target(module).values())
        held, by_live = self._held(module), dict[Tensor, Tensor]()
        if not held.tensors:
            return []
        averages = {}
        with torch.inference_mode(False):
            for name, live in self._source_tensors(module).items():
                key = name.replace(".", "/")
                average = held.tensors.get(key)
                if average is None or average.shape != live.shape:  # A new or resized tensor starts from its values.
                    average = averaging.new_average(live)
                averages[key] = by_live.setdefault(live, sharded_like(live, average).to(live.device))
        if any(held.tensors.get(key) is not average for key, average in averages.items()):
            self._layout = []  # The follower has other tensors.
        held.tensors = averages
        return [(average, live) for live, average in by_live.items()]

    def _paired_with_target(self, module: LightningModule) -> dict[str, averaging.Pair]:
        """Return the pairs by name. The target gets a copy of each buffer that the source has filled or resized."""
        network = self._network(module, str(self.target))
        source, target = _tensors_of(self._network(module, self.source)), _tensors_of(network)
        pairs: dict[str, averaging.Pair] = {}
        seen: set[Tensor] = set()
        for name, live in source.items():
            if name not in target or target[name].shape != live.shape:
                if isinstance(live, nn.Parameter):
                    self._check_alike(source, target)
                path, _, key = f"{self.target}.{name}".rpartition(".")
                target[name] = live.detach().clone()
                self._network(module, path).register_buffer(key, target[name])
            if target[name] is not live and target[name] not in seen:
                seen.add(target[name])
                pairs[name] = (target[name], live)
        return pairs

    def _source_tensors(self, module: LightningModule) -> dict[str, Tensor]:
        """Return the source's tensors by their names in the module. Extra state is a copy, and cannot be followed."""
        tensors = _tensors_of(self._network(module, self.source), self.source)
        return {name: tensor for name, tensor in tensors.items() if not name.endswith("._extra_state")}

    def _held(self, module: LightningModule) -> Held:
        prefix = AVERAGE_OF if self.average_name is None else f"kept_{self.average_name}_{AVERAGE_OF}"
        return Context(module).callbacks_modules.held(f"{prefix}{self.source}".replace(".", "/"))

    def _network(self, module: nn.Module, name: str) -> nn.Module:
        networks = {uncompiled(known): child for known, child in reversed(list(module.named_modules(None, "", False)))}
        if not name or name not in networks:
            raise ValueError(
                f"{self.state_key}: the module has no network {name!r}.{did_you_mean(name, networks)} "
                f"It has: {listing(known for known, _ in module.named_children())}."
            )
        return networks[name]

    def _check_alike(self, source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
        shapes = [{(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (source, target)]
        if differing := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
            raise ValueError(f"{self.state_key}: the two differ in {listing(differing)}. Use copy.deepcopy(source).")
        if all(tensor is target[name] for name, tensor in source.items()):
            raise ValueError(f"{self.state_key}: the two are the same weights. Use copy.deepcopy(source).")


def _parse_decay(decay: Any, path: str) -> Ramp:
    if callable(decay):
        return GivenRamp(path, decay)
    given = config.unwrap(decay)
    ends = [config.number(end, path, minimum=0) for end in (given if isinstance(given, list | tuple) else [given] * 2)]
    if len(ends) != 2 or max(ends) > 1:
        raise ValueError(f"{path}: expected a number from 0 to 1, two of them, or a function; got {decay!r}.")
    return Ramp(path, *ends)


def _tensors_of(network: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    state = network.state_dict(prefix=prefix and f"{prefix}.", keep_vars=True)
    return {uncompiled(name): tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}


def _layout_of(networks: Sequence[nn.Module]) -> list[object]:
    """Return something that changes when a tensor of the networks is added, replaced or resized."""
    layout: list[object] = []
    for network in networks:
        layout.extend(map(id, network.parameters()))
        layout.extend((id(buffer), buffer.shape) for buffer in network.buffers())
    return layout

"""This file tests once whether a batch's gradient is that of its two halves, weighed by their items.

If it is, the update may be split in any way. If other weights would fit, the count is wrong. If none would, the loss
is no mean at all.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fulmen._support import messages
from fulmen._support.libraries import is_from_transformers
from fulmen._support.memory import is_out_of_memory, release_memory
from fulmen.engine import keeping
from fulmen.engine.batch import Batch
from fulmen.engine.counting import trial
from fulmen.engine.counting.counter import Finding, Rule, count_by
from fulmen.engine.counting.trial import Reading
from fulmen.engine.parallel.fsdp_precision import gathers_in_16_bits
from fulmen.engine.training import Training

_BATCHES_TO_TRY = 3
_CUTS_TO_TRY = 3  # Two halves may have the same count by chance.
_SMALLEST_NORM = 1e-6  # A gradient below this may be all rounding.
_ROUTERS_SHARE = 0.05  # A mixture of experts has a small term that is no mean.


class Verdict(enum.Enum):
    """`Verdict` says whether a loss is a mean over the counted items, a mean over others, or no mean."""

    MEAN = enum.auto()
    OTHER_COUNT = enum.auto()
    NO_MEAN = enum.auto()


class _Cut(NamedTuple):
    """`_Cut` names two neighbouring runs of a batch's rows."""

    start: int
    middle: int
    stop: int


class _Halves(NamedTuple):
    """`_Halves` holds the products of three gradients, the whole's first, and the halves' item shares by each rule."""

    products: Tensor
    shares: dict[Rule, float]

    def distance(self, share: float) -> float:
        """Return how far this mix of the halves is from the whole, as a share of the largest gradient."""
        weights = self.products.new_tensor([1, -share, share - 1])
        return float(((weights @ self.products @ weights).clamp(min=0) / self.products.diag().max()).sqrt())

    def best_share(self) -> float:
        (_, first, second), (_, own, both), (_, _, other) = self.products.tolist()
        return min(1, max(0, (first - second - both + other) / (own - 2 * both + other or 1)))


class SplitCheck:
    """All ranks test on rank 0's first pass, and come to the same end."""

    def __init__(self, training: Training) -> None:
        self._training, self._module, self._ranks = training, training.module, training.ranks
        self._counter, self._splitter = training.runner.counter, training.runner.splitter
        self._phases: Sequence[str | None] = training.adapter.phases or (None,)
        self._has_run_out = False  # Whether the latest failure was for lack of memory.
        self._in_32_bits = True
        self._setting = str(training.run.micro_batch_size)

    def is_due(self) -> bool:
        return self._training.split_tests.get(self._setting, 0) < _BATCHES_TO_TRY

    def run(self, batch: Batch) -> None:
        """Choose each phase's rule for counting, or refuse the split. All ranks must call this."""
        tests = self._training.split_tests
        tests[self._setting] = tests.get(self._setting, 0) + 1
        data = trial.batch_of_first_rank(self._training, batch.passes[0].data if batch.has_samples else None)
        if data is None or any(map(nn.parameter.is_lazy, self._module.parameters())):
            return
        has_16_bits = any(one.element_size() < 4 for one in self._module.parameters())
        has_16_bits |= gathers_in_16_bits(self._module)
        has_autocast = "mixed" in str(self._training.trainer.precision)
        with keeping.weights(self._module):
            self._in_32_bits = not has_16_bits  # Autocast's rounding would hide a wrong count.
            has_served = self._run_on(data)
            if not has_served and self._in_32_bits and has_autocast:  # Some kernels take only 16 bits.
                self._in_32_bits = False
                has_served = self._run_on(data)
        if has_served:
            tests[self._setting] = _BATCHES_TO_TRY

    def _run_on(self, data: Any) -> bool:
        """Test on this batch, and say whether it has served."""
        rows = self._rows_in(data)
        size = min(rows, max(2, self._splitter.size or rows))
        while (whole := self._read(data, slice(size) if size < rows else None)) is None:
            if size < 4 or not any(self._ranks.exchange(self._has_run_out)):
                return False
            size //= 2
        for number, reading in enumerate(whole):
            if self._choose_rule(number, reading) and size > 1:
                self._test(number, data, rows, size, reading)
        return any(reading.losses or reading.is_counted for reading in whole)

    def _rows_in(self, data: Any) -> int:
        """Count the batch's rows. The result is 1 if they cannot be cut."""
        try:
            size = self._splitter.splittable_size(data)
            self._splitter.rows_of(data, slice(0, 1))
        except ValueError:
            return 1
        return size

    def _finding(self, number: int) -> Finding:
        return self._counter.findings.setdefault(self._phases[number], Finding())

    def _choose_rule(self, number: int, reading: Reading) -> bool:
        """Give a phase its rule if it has none, and say whether there is anything to test."""
        finding, losses = self._finding(number), reading.losses
        if not losses or reading.is_counted:
            return False
        finding.rule = self._ranks.exchange(finding.rule or reading.rule)[0]
        is_cross_entropy = count_by("rows", losses[0], reading.calls) is not None and len(losses) == 1
        return self._training.run.micro_batch_size is not None or not is_cross_entropy

    # The test

    def _test(self, number: int, data: Any, rows: int, size: int, whole: Reading) -> None:
        is_cut = self._training.runner.recovers or (self._splitter.size or rows) < rows
        for cut in _cuts(rows, size):
            verdict = self._verdict(number, data, cut, whole if (cut.start, cut.stop) == (0, size) else None)
            may_part_pairs = verdict is None or (verdict is Verdict.NO_MEAN and (cut.middle - cut.start) % 2)
            if may_part_pairs and self._splitter.size and is_cut:
                # Samples may belong together in twos, so the cut that training would make has the last word.
                real = _Cut(0, self._splitter.size, min(rows, 2 * self._splitter.size))
                verdict = (real != cut and self._verdict(number, data, real)) or verdict
            if verdict is Verdict.MEAN:
                continue
            if verdict is None:
                return
            if self._draws(number, data, cut, all_layers=False):  # Some dropout may not be a layer of its own.
                if self._draws(number, data, cut, all_layers=True):
                    return
                verdict = self._verdict(number, data, cut, all_layers=True)
            if verdict is Verdict.OTHER_COUNT:
                raise ValueError(
                    f"{self._subject(number)} is a mean over something other than the batch's samples, such as a "
                    "mask. So the parts of an update cannot be weighed. Return what it divides by: "
                    "{'loss': loss, 'num_items': mask.sum()}."
                )
            if verdict is Verdict.NO_MEAN:
                self._report_no_mean(number, is_cut=is_cut)
                return

    def _subject(self, number: int) -> str:
        return f"The loss of phase {self._phases[number]}" if self._phases[number] else "The loss"

    def _report_no_mean(self, number: int, *, is_cut: bool) -> None:
        found = (
            f"{self._subject(number)} is not a mean over its items (it is a sum, its terms have different counts, or "
            "its samples see each other)"
        )
        if is_cut:
            raise ValueError(
                f"micro_batch_size: {found}. So micro-batches would change it. Return fulmen.GlobalLoss(function, "
                "*tensors) as the loss, whose function gets all samples. To average the micro-batches' losses all the "
                "same, return 'num_items'."
            )
        messages.info(f"{found}. Each batch and rank has its own, and those are averaged. See fulmen.GlobalLoss.")

    def _verdict(
        self, number: int, data: Any, cut: _Cut, whole: Reading | None = None, *, all_layers: bool = False
    ) -> Verdict | None:
        """Compare these rows with their two parts. It takes up another rule if that one gives the right weights."""
        spans = [_rows(cut), slice(cut.start, cut.middle), slice(cut.middle, cut.stop)]
        readings = [whole] if whole else []
        for span in spans[len(readings) :]:
            if (found := self._read(data, span, all_layers=all_layers)) is None:
                return None
            readings.append(found[number])
        finding = self._finding(number)
        if (halves := self._compare(readings, finding.rule or "rows")) is None:
            return None
        noise, tolerance = self._tolerances(finding)
        moved, residual = halves.distance(halves.shares[finding.rule or "rows"]), halves.distance(halves.best_share())
        if moved > 5 * noise and residual < min(noise, moved / 20):
            for rule, share in halves.shares.items():
                if halves.distance(share) < min(noise, moved / 10):
                    finding.rule = rule
                    return Verdict.MEAN
            return Verdict.OTHER_COUNT
        return Verdict.MEAN if moved < tolerance else Verdict.NO_MEAN

    def _compare(self, readings: Sequence[Reading], current: Rule) -> _Halves | None:
        """Multiply the three gradients. The result is None if one is missing, not finite or next to nothing."""
        counts: dict[Rule, list[float]] = {}
        for rule in dict.fromkeys([current, "call", "cross-entropies", "losses"]):
            counts[rule] = [_items(rule, reading) for reading in readings[1:]]
        counts = self._ranks.exchange(counts)[0]
        gradients = [reading.gradient for reading in readings if reading.gradient is not None]
        if len({len(one) for one in gradients}) != 1 or len(gradients) < 3 or not all(counts[current]):
            return None
        stacked = torch.stack(gradients)
        products = torch.tensor(self._ranks.exchange((stacked @ stacked.T).tolist()), dtype=torch.float64).sum(0)
        if not products.isfinite().all() or products.diag().max() < _SMALLEST_NORM**2:
            return None
        return _Halves(products, {rule: first / (first + second or 1) for rule, (first, second) in counts.items()})

    def _tolerances(self, finding: Finding) -> tuple[float, float]:
        """Return how far rounding moves a gradient, and beyond what distance a loss counts as no mean."""
        module = self._module
        if not self._in_32_bits:
            noise, tolerance = 1e-2, 0.1
        elif module.device.type == "cpu" and torch.get_float32_matmul_precision() == "highest":
            noise, tolerance = 2e-5, 1e-3
        else:
            noise, tolerance = 1e-3, 2e-2
        may_route = finding.rule == "cross-entropies" and any(map(is_from_transformers, module.modules()))
        return noise, _ROUTERS_SHARE if may_route else tolerance

    # Running forward

    def _read(self, data: Any, rows: slice | None, *, all_layers: bool = False) -> list[Reading] | None:
        """Return None if forward cannot run on these rows, or memory does not suffice."""
        readings = None
        try:
            with trial.trying(self._training, keeps_parameters=False):
                trial.calm(self._module, all_layers=all_layers)
                cut_out = data if rows is None else self._splitter.rows_of(data, rows)
                readings = trial.read(self._training, cut_out, in_32_bits=self._in_32_bits)
        except Exception as error:  # noqa: BLE001  # If it is a fault in forward, the real batch raises it next.
            self._has_run_out = is_out_of_memory(error)
        if readings is None:
            release_memory()
        return readings if all(self._ranks.exchange(readings is not None)) else None

    def _draws(self, number: int, data: Any, cut: _Cut, *, all_layers: bool) -> bool:
        """Say whether forward draws, or gives another result at a second call by a state that it keeps."""
        differs, rows = True, self._splitter.rows_of(data, _rows(cut))
        try:
            with trial.trying(self._training, keeps_parameters=False):
                trial.calm(self._module, all_layers=all_layers)
                first, second = (
                    trial.read(self._training, rows, seed=seed, in_32_bits=self._in_32_bits)[number] for seed in (1, 2)
                )
            if first.gradient is not None and second.gradient is not None and not first.has_drawn:
                moved = (first.gradient - second.gradient).norm()
                differs = bool(moved > self._tolerances(Finding())[0] * first.gradient.norm())
        except Exception:  # noqa: BLE001
            release_memory()
        return any(self._ranks.exchange(differs))


def _rows(cut: _Cut) -> slice:
    return slice(cut.start, cut.stop)


def _cuts(rows: int, size: int) -> Iterator[_Cut]:
    """Yield cuts of at most `size` rows: the middles of the first few runs, and a lopsided one if there is only one."""
    for start in range(0, rows - size + 1, size)[:_CUTS_TO_TRY]:
        yield _Cut(start, start + size // 2, start + size)
    if rows < 2 * size and size >= 8:
        yield _Cut(0, size // 8 * 2, size)


def _items(rule: Rule, reading: Reading) -> float:
    losses = reading.losses
    count = count_by(rule, losses[0], reading.calls) if len(losses) == 1 else None
    return float(reading.rows if count is None else count)

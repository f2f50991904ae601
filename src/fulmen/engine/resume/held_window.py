"""A held window in a checkpoint between updates: how its batches were run, and where to read them again."""

import copy
import itertools
from typing import Any

from lightning.pytorch.utilities import move_data_to_device

from fulmen._support import lightning, rng
from fulmen._support.compare import digest
from fulmen.engine.algorithms.arguments import Arguments
from fulmen.engine.algorithms.runner import WindowRunner
from fulmen.engine.algorithms.window import HeldBatch, Piece
from fulmen.engine.forward.micro_batches import MicroBatch
from fulmen.engine.resume.position import Position, restores_itself, resumable_loader


class HeldWindow:
    def __init__(self, runner: WindowRunner) -> None:
        self.runner, self.window, self.trainer = runner, runner.window, runner.module.trainer
        self._start: dict[str, Any] | None = None  # The loader's position after the last update.

    def after_update(self, position: Position) -> None:
        loop, loader = self.runner.loop, resumable_loader(self.trainer)
        is_long = self.trainer.accumulate_grad_batches > 1 or all(managed.frequency > 1 for managed in loop.optimizers)
        if is_long and loader is not None:
            self._start = copy.deepcopy(loader.position_after(position.batches_done))

    def state_dict(self) -> dict[str, Any]:
        window, phases = self.window, self.runner.batcher.global_phases
        state: dict[str, Any] = {"global_phases": sorted(phases, key=str)} if phases else {}
        if not (window.batches or window.pieces):
            return state
        if not all(piece.random for piece in window.pieces):  # The very first GlobalLoss came unforeseen.
            return state | {"window": {}}
        batches = [
            (held.index, held.is_filler, digest(held.batch), _loadable(held.transfer_random), held.metric_inputs)
            for held in window.batches
        ]
        pieces = [
            (p.held.index, tuple(p.part), _loadable(p.random), p.numbers, p.arguments and tuple(p.arguments))
            for p in window.pieces
        ]
        buffers = dict(window.start.copies) if window.start and window.pieces else {}
        window.note_hooks()
        hooks = {"scalars": [held.scalars for held in window.batches], "set_by_hooks": sorted(window.set_by_hooks)}
        saved = {"start": self._start, "batches": batches, "pieces": pieces, "buffers": buffers, **hooks}
        return state | {"window": saved}

    def load_state_dict(self, state: dict[str, Any], position: Position | None, is_same_split: bool) -> bool:
        """Called before the loader goes to its place. False if the window's batches cannot be had again."""
        self.runner.batcher.global_phases.update(state.get("global_phases", ()))
        saved, self._start = state.get("window"), state["data"]
        if saved is None:
            return True
        self._start = saved.get("start")
        batches = self._read(saved, position) if saved and position and is_same_split else None
        if not all(self.runner.ranks.exchange(batches is not None)) or batches is None:
            self.runner.closures.checked.update(managed.name for managed in self.runner.loop.optimizers)
            return False
        self.window.batches, self.window.set_by_hooks = list(batches.values()), set(saved["set_by_hooks"])
        self.window.end_batch()
        for held, scalars in zip(self.window.batches, saved["scalars"], strict=True):
            held.scalars = scalars
        for index, part, random, numbers, arguments in saved["pieces"]:
            given = arguments and Arguments(*move_data_to_device(arguments, self.runner.module.device))
            self.window.pieces.append(Piece(batches[index], MicroBatch(*part), random, numbers, given))
        if self.window.pieces:
            self.window.remember_start().load(saved["buffers"])
        return True

    def _read(self, saved: dict[str, Any], position: Position) -> dict[int, HeldBatch] | None:
        trainer, module, loader = self.trainer, self.runner.module, resumable_loader(self.trainer)
        if restores_itself(trainer):
            return None
        wanted, start, batches = {batch[0]: batch for batch in saved["batches"]}, saved["start"], {}
        first = loader.seek(start, is_mid_epoch=min(wanted) > 0) if loader is not None and start else 0
        with rng.set_aside(module.device):
            source = itertools.islice(lightning.training_batches(trainer), max(0, position.batches_done - first))
            for index, batch in enumerate(source, start=first):
                if index not in wanted:
                    continue
                _, is_filler, expected, random, inputs = wanted[index]
                if random:
                    rng.restore(random, module.device)
                batch = lightning.transfer_batch(trainer, batch)
                if digest(batch) == expected:
                    inputs = move_data_to_device(inputs, module.device)
                    batches[index] = HeldBatch(index, batch, is_filler, random, inputs)
        return batches if len(batches) == len(wanted) else None


def _loadable(random: dict[str, Any] | None) -> dict[str, Any] | None:
    return random and rng.loadable(random)

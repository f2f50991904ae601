"""This file holds a `GlobalLoss`'s arguments joined over micro-batches and ranks, and its function run on them."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from fulmen._support import rng
from fulmen._support.batch import detached
from fulmen._support.memory import is_out_of_memory
from fulmen._support.names import listing
from fulmen._support.ranks import Ranks
from fulmen._support.sharding import is_sharded
from fulmen.checkpoint.weights import is_callback_owned
from fulmen.engine.forward.output import StepOutput, read_output
from fulmen.engine.forward.reads import ReadWatcher
from fulmen.engine.global_loss.arguments import ArgumentReader, Arguments, call_with, may_compare
from fulmen.engine.global_loss.loss import GlobalLoss

_PATIENCE = timedelta(minutes=5)


def require_switch_on_all(ranks: Ranks, place: str) -> None:
    """Raise unless all ranks have their first `GlobalLoss` after ordinary losses at this `place`.

    A rank that still has ordinary losses no longer asks the others, so this waits only for a limited time.
    """
    if ranks.size > 1 and not ranks.meet(place, _PATIENCE):
        raise ValueError(
            f"GlobalLoss: rank {ranks.own} has its first one {place}, after ordinary losses, and another rank did not "
            "come with its own. Switch on all ranks at once, as by self.global_step, or return a GlobalLoss from the "
            "first batch on."
        )


class _Block(NamedTuple):
    """`_Block` describes one micro-batch's rows. Blocks sort into the data's order."""

    pass_number: int
    rank: int
    number: int  # Among its rank's micro-batches.
    counts: list[int]  # By tensor; 0 for a scalar.
    size: int | None


class _Share(NamedTuple):
    """`_Share` holds what a rank tells the others about its micro-batches."""

    traits: list[dict[str, str]]  # The distinct `Arguments.traits` of its micro-batches.
    attributes: list[dict[str, str]]  # Their distinct `Arguments.attributes`.
    forms: list[tuple[torch.Size, torch.dtype]]  # Each tensor's shape after the first axis, and its dtype.
    blocks: list[_Block]
    num_items: list[float]  # By micro-batch.


class WholeBatch:
    """`WholeBatch` joins the arguments of a `GlobalLoss` over all micro-batches and ranks, and runs its function.

    All ranks must build one together. `parts` are this rank's micro-batches, of which there may be none.
    """

    def __init__(
        self,
        parts: Sequence[Arguments],
        reader: ArgumentReader,
        module: LightningModule,
        ranks: Ranks,
        *,
        is_in_passes: bool,
    ) -> None:
        if ranks.copies > 1:
            raise ValueError(
                "GlobalLoss: under tensor parallelism it would get each sample several times. Use FSDP2 alone."
            )
        self._parts, self._module, self._ranks, self._is_in_passes = parts, module, ranks, is_in_passes
        self._reader, self._constants = reader, set[int]()  # The arguments that are passed once, by their index.
        self._shares = ranks.exchange(self._share())
        _require_alike([traits for share in self._shares for traits in share.traits])
        self.num_items = sum(sorted(count for share in self._shares for count in share.num_items))
        self.callers = sum(bool(share.traits) for share in self._shares)  # Ranks that have the function.
        self.tensors: list[Tensor] = []
        self._blocks = sorted(block for share in self._shares for block in share.blocks)
        self.has_first_rows = bool(self._blocks) and self._blocks[0].rank == module.global_rank
        if self.num_items:
            self._join()

    def _share(self) -> _Share:
        traits, attributes, blocks = [], [], []
        for number, part in enumerate(self._parts):
            named = zip(part.names, part.tensors, strict=True)
            scalars = {name: tensor for name, tensor in named if not tensor.ndim and may_compare(self._module)}
            found = part.traits | {name: repr(tensor.item()) for name, tensor in scalars.items()}
            if found not in traits:
                traits.append(found)
            if part.attributes not in attributes:
                attributes.append(part.attributes)
            if not part.is_weightless:
                counts = [len(tensor) if tensor.ndim else 0 for tensor in part.tensors]
                blocks.append(_Block(part.pass_number, self._module.global_rank, number, counts, part.size))
        forms = [(tensor.shape[1:], tensor.dtype) for part in self._parts[:1] for tensor in part.tensors]
        return _Share(traits, attributes, forms, blocks, [part.num_items for part in self._parts])

    def _join(self) -> None:
        """Fill `tensors` with the joined arguments, as leaves that collect the function's gradients."""
        mine = [part.tensors for part in self._parts if not part.is_weightless]
        rows = {(self._module.global_rank, number): part.tensors for number, part in enumerate(self._parts)}
        if self._ranks.size > 1:
            rows = self._gather(mine)
        self._rows = [rows[block.rank, block.number] for block in self._blocks]
        if not self._parts:
            return
        key = (*self._parts[0].names, self._parts[0].traits["the function"])
        if len(self._blocks) > 1 and (may_compare(self._module) or key not in self._reader.constants):
            self._reader.constants[key] = set(filter(self._is_constant, range(len(self._parts[0].names))))
        self._constants = self._reader.constants.get(key, set())
        for index, own in enumerate(self._parts[-1].tensors):
            if own.ndim and index not in self._constants:
                whole = torch.cat([tensors[index] for tensors in self._rows]).to(own.device)
            else:
                whole = own.clone()
            needs_gradient = any(part.need_gradients[index] for part in self._parts)
            self.tensors.append(whole.contiguous().requires_grad_(needs_gradient))

    def _gather(self, mine: list[list[Tensor]]) -> dict[tuple[int, int], list[Tensor]]:
        """Return every micro-batch's tensors, by its rank and number.

        They travel in one collective, as bytes, padded to the rank with the most.
        """
        forms = next(share.forms for share in self._shares if share.traits)
        counts = [[[b.counts[index] for b in share.blocks] for index in range(len(forms))] for share in self._shares]
        widths = [
            16 * (max(sum(theirs[index]) for theirs in counts) * math.prod(shape) * dtype.itemsize // 16 + 1)
            for index, (shape, dtype) in enumerate(forms)
        ]

        def blocks_in(memory: Tensor, rank: int) -> list[list[Tensor]]:
            columns = [
                chunk.view(dtype)[: sum(rows) * math.prod(shape)].view(sum(rows), *shape).split(rows)
                for chunk, rows, (shape, dtype) in zip(memory.split(widths), counts[rank], forms, strict=True)
            ]
            return [[column[number] for column in columns] for number in range(len(self._shares[rank].blocks))]

        memory = torch.zeros(sum(widths), dtype=torch.uint8, device=self._module.device)
        for places, tensors in zip(blocks_in(memory, self._module.global_rank), mine, strict=True):
            for place, tensor in zip(places, tensors, strict=True):
                place.copy_(tensor)
        return {
            (rank, block.number): tensors
            for rank, theirs in enumerate(self._ranks.all_gather_tensor(memory))
            for block, tensors in zip(self._shares[rank].blocks, blocks_in(theirs, rank), strict=True)
        }

    def _is_constant(self, index: int) -> bool:
        """Say whether an argument is no rows of samples, but the same tensor each time, as a queue is."""
        (first, *others), part = (tensors[index] for tensors in self._rows), self._parts[-1]
        if not (part.tensors[index].ndim and first.numel()):
            return False
        is_same = all(torch.equal(first, other) for other in others)
        if part.is_kept[index] and not is_same:
            raise ValueError(
                f"GlobalLoss: {part.names[index]} is a buffer that differs between micro-batches or ranks. Change it "
                "in the function, which runs once for the whole batch."
            )
        if part.is_kept[index] or not is_same or len(first) == self._blocks[0].size:
            return part.is_kept[index]
        is_varied = first.is_floating_point() and first.ndim > 1 and not (first == first[0]).all()  # Unlike a mask.
        return is_varied or part.is_repeated[index] or (len(first) == 1 and part.need_gradients[index])

    def evaluate(self, loss: GlobalLoss | None, seed: int) -> StepOutput:
        """Return the function's result, with this rank's items. `seed` decides its draws, alike on all ranks."""
        output = None
        if loss is not None:
            rng.seed_on(self._module.device, seed)
            output = self._call(loss)
        if self.callers < self._ranks.size:
            output = self._share_result(output)
        assert output is not None
        if self._is_in_passes:  # One rank counts them all, as shares of the loss would be rounded.
            return output._replace(num_items=self.num_items if self.has_first_rows else 0)
        return output._replace(num_items=sum(part.num_items for part in self._parts))

    def _differing_attributes(self) -> dict[str, Tensor]:
        """Return the module's tensor attributes that forward has left with other values in some micro-batch."""
        found = [attributes for share in self._shares for attributes in share.attributes]
        names = {name for one in found for name in one if any(other.get(name) != one[name] for other in found)}
        return {name: one for name in names if isinstance(one := vars(self._module).get(name), Tensor)}

    def _call(self, loss: GlobalLoss) -> StepOutput:
        """Call the function on the joined arguments, and check what it has read and returned."""
        first_node, differing = torch.autograd._get_sequence_nr(), self._differing_attributes()
        watcher = ReadWatcher(differing)
        try:
            with watcher if differing else contextlib.nullcontext():
                returned = call_with(loss, [tensor.clone() for tensor in self.tensors])  # It may write to them.
        except (RuntimeError, ValueError, IndexError) as error:
            _refuse_reads(watcher.names)
            if is_out_of_memory(error) or not any(map(is_sharded, self._module.parameters())):
                raise
            raise ValueError(
                f"GlobalLoss: the function failed ({error}). Under FSDP2 it may call the module's networks, but cannot "
                "read a sharded weight itself. Put the weight in a network of its own, or pass a scalar as an argument."
            ) from error
        _refuse_reads(watcher.names)
        state = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in state or state.keys() - {"loss", "log"}:
            raise ValueError(f"GlobalLoss: the function's dict has {listing(state)}. It takes 'loss' and 'log'.")
        value = state["loss"]
        if not (isinstance(value, Tensor) and value.numel() == 1):
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"GlobalLoss: the function must return a scalar tensor, such as a mean; got {found}.")
        _refuse_older_nodes(value, first_node)
        return read_output(state, None, optimizers=None)

    def _share_result(self, output: StepOutput | None) -> StepOutput:
        """Send the function's result and the buffers it left to the ranks whose forward returned None throughout."""
        buffers = {name: buffer for name, buffer in self._module.named_buffers() if not is_callback_owned(name)}
        mine = output and move_data_to_device((detached(output.state), buffers), "cpu")
        state, theirs = move_data_to_device(next(filter(None, self._ranks.all_gather(mine))), self._module.device)
        if output is not None:
            return output
        for name, buffer in theirs.items():
            owner, _, key = name.rpartition(".")
            setattr(self._module.get_submodule(owner), key, buffer)
        return read_output(state, None, optimizers=None)

    def gradients(self, *, is_counted_once: bool) -> list[list[Tensor | None]]:
        """Return the arguments' gradients for each of this rank's micro-batches, after the function's backward.

        Every caller has the whole gradient, and ranks are averaged. So that of rows, which only one rank has, is
        multiplied; and that of a scalar goes to one micro-batch on each. With `is_counted_once` ranks are added, and
        a scalar's goes to the first micro-batch of all.
        """
        found: list[list[Tensor | None]] = [[None] * len(self.tensors) for _ in self._parts]
        for index, whole in enumerate(self.tensors):
            if whole.grad is None or not whole.ndim or index in self._constants:
                if not is_counted_once or self.has_first_rows:
                    found[self._blocks[0].number if is_counted_once else -1][index] = whole.grad
                continue
            by_block = whole.grad.split([block.counts[index] for block in self._blocks])
            for block, rows in zip(self._blocks, by_block, strict=True):
                if block.rank == self._module.global_rank:
                    found[block.number][index] = rows * (1 if is_counted_once else self.callers)
        return found


def _require_alike(traits: Sequence[Mapping[str, str]]) -> None:
    for other in traits[1:]:
        for name in {**traits[0], **other}:
            one, another = traits[0].get(name, "missing"), other.get(name, "missing")
            if one != another:
                raise ValueError(
                    f"GlobalLoss: {name} differs between micro-batches or ranks: {one}, and {another}. What belongs "
                    "to the samples must be an argument with a row for each, padded to one shape; what belongs to "
                    "the whole batch, such as its size, is computed inside the function."
                )


def _refuse_reads(attributes: set[str]) -> None:
    if attributes:
        raise ValueError(
            f"GlobalLoss: 'self.{min(attributes)}', which the function captures, differs between micro-batches or "
            "ranks. What belongs to the samples must be an argument with a row for each."
        )


def _refuse_older_nodes(loss: Tensor, first_node: int) -> None:
    """Raise if the loss's graph has a node from before the function was called, and so from forward.

    torch numbers a graph's nodes as it makes them. A parameter's own node has the highest number there is.
    """
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        if node._sequence_nr() < first_node:
            raise ValueError(
                f"GlobalLoss: the function uses a tensor that forward has computed from parameters ({node.name()}). "
                "Pass it as an argument, as in GlobalLoss(f, a, b, self.logit_scale.exp()), or compute it inside."
            )
        seen.add(node)
        waiting.extend(following for following, _ in node.next_functions)

"""This file communicates between ranks.

With one process, most methods return at once. `meet`, `broadcast`, `from_first`, `all_gather_tensor`, `all_to_all`,
`copy_together` and `alone` need a process group.
"""

import functools
import math
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_LENGTH_BYTES = 8
_WARY_UPDATES = 20
_PATIENCE = timedelta(days=7)
_FIX = "All ranks must make such calls together, whatever their data is, and also under `if trainer.is_global_zero`."


_host_groups: dict[dist.ProcessGroup, dist.ProcessGroup] = {}  # Of the current world alone.
_patient_groups: dict[dist.ProcessGroup, dist.ProcessGroup] = {}  # The same.
_capacities: dict[object, int] = {}  # By group, the bytes that each rank sends in an exchange.


def _host_group(world: dist.ProcessGroup, timeout: timedelta | None) -> dist.ProcessGroup:
    """Return a gloo group for values on the host. Through NCCL, reading the answer would wait for the device."""
    if world not in _host_groups:
        _host_groups.clear()
        _patient_groups.clear()
        _capacities.clear()
        _host_groups[world] = world if dist.get_backend(world) == "gloo" else _new_gloo_group(timeout)
    return _host_groups[world]


def _new_gloo_group(timeout: timedelta | None) -> dist.ProcessGroup:
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise RuntimeError(
            "The ranks could not connect over gloo, which carries fulmen's small messages and chooses its own network "
            "interface. Set GLOO_SOCKET_IFNAME to one that joins the nodes, such as the one in NCCL_SOCKET_IFNAME "
            f"(it is {os.environ.get('GLOO_SOCKET_IFNAME', 'not set')} now). gloo said: {error}"
        ) from error


def _unfilled(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Return an uninitialized tensor for a collective to fill. In deterministic mode `torch.empty` writes NaN."""
    storage = torch.UntypedStorage(math.prod(shape) * like.itemsize, device=like.device)
    return like.new_empty(0).set_(storage).view(shape)


def _who_does_what(doings: Sequence[str | None]) -> str:
    firsts = {doing: doings.index(doing) for doing in doings}
    return ", and ".join(f"rank {rank} {doing or 'has gone on'}" for doing, rank in firsts.items())


class Ranks:
    """`Ranks` communicates between a Trainer's processes.

    Every method is a collective: all ranks call it, in one order.
    """

    def __init__(self, size: int, timeout: timedelta | None = None, copies: int = 1) -> None:
        """The `timeout` of a process group's first `Ranks` holds for all later ones.

        `copies` says how many neighbouring ranks have the same samples, as under tensor parallelism.
        """
        self.size, self.copies = size, copies
        self.own = dist.get_rank() if size > 1 and dist.group.WORLD else 0
        self._wary_updates = _WARY_UPDATES
        self._group = _host_group(dist.group.WORLD, timeout) if size > 1 and dist.group.WORLD else None

    @classmethod
    def joined(cls) -> "Ranks":
        """Return the ranks of the default process group, or a single rank if there is no group yet."""
        return cls(dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1)

    @property
    def is_wary(self) -> bool:
        """Whether the ranks should meet before they communicate on the device, where a stray one would hang them all.

        That holds for a run's first updates, for the first of each epoch, and for some after the user's code has had
        them communicate. It is the same on all ranks.
        """
        return self._wary_updates > 0 and self.size > 1

    def be_wary(self, updates: int = 1) -> None:
        self._wary_updates = max(self._wary_updates, updates)

    def count_update(self) -> None:
        self._wary_updates -= 1

    def announce(self, doing: str) -> None:
        """Raise on all ranks unless all of them are about to do this."""
        self.exchange(None, doing=doing)
        self.be_wary(_WARY_UPDATES)

    def exchange(self, value: T, *, doing: str | None = None, fix: str = _FIX) -> list[T]:
        """Return every rank's small value, in rank order. It takes one collective, and `all_gather_object` two.

        `doing` completes "This rank ...". If that differs between the ranks, all raise.
        """
        return [value] if self.size == 1 else self.start_exchange(value, doing=doing, fix=fix)()

    def start_exchange(self, value: T, *, doing: str | None = None, fix: str = _FIX) -> Callable[[], list[T]]:
        """Start an `exchange` in the background. Call the result for its values, before any other collective."""
        if self.size == 1:
            return lambda: [value]
        payload, capacity = pickle.dumps((doing, value)), _capacities.get(self._group, 1024)
        message = len(payload).to_bytes(_LENGTH_BYTES) + payload
        mine = torch.frombuffer(bytearray(message[:capacity].ljust(capacity, b"\0")), dtype=torch.uint8)
        table = torch.empty(self.size, capacity, dtype=torch.uint8)
        work = dist.all_gather(list(table), mine, group=self._group, async_op=True)

        def finish() -> list[T]:
            work.wait()
            rows = [row.tobytes() for row in table.numpy()]
            needed = _LENGTH_BYTES + max(int.from_bytes(row[:_LENGTH_BYTES]) for row in rows)
            if needed <= capacity:
                doings, values = zip(*(pickle.loads(row[_LENGTH_BYTES:]) for row in rows), strict=True)
                if len(set(doings)) > 1:
                    raise RuntimeError(f"The ranks have taken different paths: {_who_does_what(doings)}. {fix}")
                return list(values)
            _capacities[self._group] = 2 * needed
            return self.exchange(value, doing=doing, fix=fix)

        return finish

    def meet(self, place: object, patience: timedelta) -> bool:
        """Say whether all ranks call this in time, with the same `place`. Some may be in another collective instead."""
        places = [place] * self.size
        try:
            group = dist.new_group(backend="gloo", timeout=patience)
            dist.all_gather_object(places, place, group=group)
        except RuntimeError:
            return False
        dist.destroy_process_group(group)
        return places == [place] * self.size

    def mean(self, value: float) -> float:
        """Return the mean of the ranks' values. Equal values stay as they are, where dividing their sum might round."""
        values = self.exchange(value)
        return value if len(set(values)) == 1 else sum(values) / len(values)

    def gather(self, value: T, *, doing: str | None = None) -> list[T]:
        """Return every rank's value, however large, on rank 0. The others get an empty list."""
        if self.size == 1:
            return [value]
        self.exchange(None, doing=doing)
        values: list = [None] * self.size if dist.get_rank() == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, however large. `exchange` would keep sending that much from then on."""
        values: list = [value] * self.size
        if self.size > 1:
            self.exchange(None)
            dist.all_gather_object(values, value, group=self._group)
        return values

    def broadcast(self, value: T, source: int) -> T:
        """Return the value of rank `source`, however large."""
        values = [value]
        dist.broadcast_object_list(values, src=source, group=self._group)
        return values[0]

    def from_first(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone, and return its result or raise its error on all. It may take days."""
        world: Any = dist.group.WORLD
        if world not in _patient_groups:
            _patient_groups[world] = _new_gloo_group(_PATIENCE)
        outcome: list[Any] = [None, None]
        if not self.own:
            try:
                outcome[0] = work()
            except Exception as error:
                kind = next((one for one in (ValueError, OSError) if isinstance(error, one)), RuntimeError)
                dist.broadcast_object_list([None, kind(str(error))], src=0, group=_patient_groups[world])
                raise
        dist.broadcast_object_list(outcome, src=0, group=_patient_groups[world])
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def all_gather_tensor(self, tensor: torch.Tensor, team: dist.ProcessGroup | None = None) -> torch.Tensor:
        """Return the tensors of all ranks, or of a team's, stacked on this one's device. They must have one shape."""
        found = _unfilled(tensor, team.size() if team else self.size, *tensor.shape)
        dist.all_gather(list(found), tensor, group=team or (self._group if tensor.is_cpu else None))
        return found

    def all_to_all(
        self, tensor: torch.Tensor, counts: list[int], team: dist.ProcessGroup | None = None
    ) -> torch.Tensor:
        """Send the rows `tensor[n]` to rank n, and return the rows that arrive: `counts[n]` from rank n."""
        _, count, width = tensor.shape
        found, group = _unfilled(tensor, sum(counts), width), team or (self._group if tensor.is_cpu else None)
        dist.all_to_all_single(found, tensor.flatten(0, 1), counts, [count] * len(counts), group=group)
        return found

    def copy_together(self, tensors: list[torch.Tensor], source: int) -> None:
        """Overwrite the tensors with those of rank `source`, in one collective per device, unseen by autograd."""
        for device in dict.fromkeys(tensor.device for tensor in tensors):
            # The widest first, so that each begins at a multiple of its element's size.
            alike = sorted((one.data for one in tensors if one.device == device), key=lambda one: -one.itemsize)
            memory = torch.cat([one.reshape(-1).view(torch.uint8) for one in alike])
            dist.broadcast(memory, src=source, group=self._group if memory.is_cpu else None)
            pairs = zip(memory.split([one.nbytes for one in alike]), alike, strict=True)
            torch._foreach_copy_(alike, [values.view(one.dtype).view(one.shape) for values, one in pairs])

    @functools.cached_property
    def alone(self) -> dist.ProcessGroup:
        """A group of this rank only. All ranks must ask for it."""
        return dist.new_subgroups(group_size=1, backend="gloo")[0]

    def copy_from_first(self, tensors: Iterable[torch.Tensor], via: torch.device | None = None) -> None:
        """Overwrite the tensors with rank 0's, one at a time. Large ones travel faster `via` a GPU than over gloo."""
        if self.size == 1:
            return
        for tensor in tensors:
            dense = tensor.detach().to(via or tensor.device).contiguous()
            dist.broadcast(dense, src=0, group=self._group if dense.is_cpu else None)
            tensor.detach().copy_(dense)

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace the tensor, in place, by its sum over the ranks."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def average(self, tensors: list[torch.Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the ranks."""
        if self.size > 1:
            started = []
            for tensor in tensors:
                tensor.div_(self.size)
                started.append(dist.all_reduce(tensor, async_op=True))
            for work in started:
                work.wait()

"""A stall names its ranks and lines, and work that only takes long is none."""

import ctypes
import inspect
import re
import time
from datetime import timedelta

import pytest
import torch
from loguru import logger
from torch.utils.data import DataLoader, Dataset

import fulmen
from tests.diagnosis.jobs import Plain, classify, fit, in_order, own, table
from tests.helpers import slow
from tests.processes import flags_for, on_kept_ranks, on_ranks

TIMEOUT, PAUSE = 1, 4


def nap():
    time.sleep(PAUSE)


NAP = f"test_stalls.py:{inspect.getsourcelines(nap)[1] + 1} in nap"


class Hanging(Dataset):
    def __init__(self, at):
        self.at, self.data = at, table()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        if index == self.at:
            nap()
        return self.data[index]


def sleeping(self, batch, stage):
    if self.global_step == 3 and self.global_rank == self.trainer.world_size - 1:
        nap()
    return classify(self, batch, stage)


def holding_the_lock(self, batch, stage):
    if self.global_step == 3 and self.global_rank == 1:
        ctypes.PyDLL(None).sleep(2 * PAUSE)
    return classify(self, batch, stage)


def leaving_one_out(self, batch, stage):
    if self.global_step == 3 and self.global_rank == 0:
        with pytest.raises(RuntimeError):  # The group's short timeout lets the test end.
            torch.distributed.all_reduce(torch.ones(1), group=self.groups[0])
    return classify(self, batch, stage)


def reports_of(job):
    heard = []
    sink = logger.add(lambda message: heard.append(message.record["message"]), level="WARNING")
    flags = {**flags_for("ddp"), "use_distributed_sampler": True}
    if job == "loader":
        module, data = Plain(), in_order(Hanging(29), batch_size=4)
    else:
        module, data = own(forward=globals()[job]), in_order(table(), batch_size=4)
    if job == "leaving_one_out":
        module.on_fit_start = lambda: setattr(
            module, "groups", [torch.distributed.new_group(timeout=timedelta(seconds=3))]
        )
    run = fit(module, data, stall_timeout=TIMEOUT, **flags)
    logger.remove(sink)
    return heard, len(run.updates)


def test_a_sleeping_forward_names_its_rank_and_line():
    ((report,), updates), (others, _) = on_kept_ranks(reports_of, "sleeping")
    assert "Behind: rank 1." in report and others == [] and updates == 6
    assert re.search(
        rf"rank 1: at step 3, in forward, at \S+{NAP} \(time.sleep\(PAUSE\)\)\n  rank 0: .* in backward", report
    )


@pytest.mark.slow
def test_a_hung_loader_names_its_rank_and_line():
    (report,), _ = on_kept_ranks(reports_of, "loader")[0]
    assert "Behind: rank 1." in report and re.search(rf"rank 1: at step 3, waiting for its loader, at \S+{NAP}", report)


@pytest.mark.slow
def test_a_collective_that_one_rank_leaves_out_names_both_lines():
    (report,), _ = on_ranks(reports_of, "leaving_one_out")[0]
    assert re.search(r"rank 0: at step 3, in forward, at \S+test_stalls.py:\d+ .*all_reduce\(torch.ones", report)
    assert "rank 1: at step 3, in backward" in report and "a collective that rank 1 left out" in report


@pytest.mark.slow
def test_a_rank_in_c_code_that_holds_the_lock_is_named():
    (report,), _ = on_ranks(reports_of, "holding_the_lock")[0]
    assert "Behind: rank 1." in report and "rank 1: no answer" in report


@pytest.mark.slow
def test_such_a_rank_prints_its_own_stack(capfd):
    def forward(self, batch, stage):
        if self.global_step == 3:
            time.sleep(TIMEOUT / 2)
            ctypes.PyDLL(None).sleep(PAUSE)
        return classify(self, batch, stage)

    fit(own(forward=forward), in_order(table()), stall_timeout=TIMEOUT)
    assert re.search(r'test_stalls.py", line \d+ in forward', capfd.readouterr().err)


@pytest.mark.slow
def test_a_hung_worker_prints_its_stack(said, capfd):
    fit(Plain(), DataLoader(Hanging(29), 8, num_workers=1), stall_timeout=TIMEOUT)
    assert "waiting for its loader" in said["WARNING"][0] and " in nap\n" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("what", ["first step", slow("validation"), slow("compiling")])
def test_long_work_is_no_stall(what, said):
    def slow_compiler(graph, inputs):
        nap()
        return graph

    compiled = torch.compile(torch.relu, backend=slow_compiler) if what == "compiling" else None

    def forward(self, batch, stage):
        if stage == "validate" and what == "validation":
            time.sleep(TIMEOUT / 2)
        elif what == "first step" and not naps:
            naps.append(nap())
        elif compiled and self.global_step == 3:
            compiled(batch[0])
        return classify(self, batch, stage)

    naps = []
    data = fulmen.DataModule(table(), table(), batch_size=4)
    fit(own(forward=forward), data, stall_timeout=2 * TIMEOUT, num_sanity_val_steps=0)
    assert said["WARNING"] == []


@pytest.mark.parametrize("given", [0, -1, "soon", True])
def test_a_bad_timeout_is_refused(given):
    with pytest.raises(ValueError, match="stall_timeout"):
        fit(own(), in_order(table()), stall_timeout=given)


@pytest.mark.parametrize("given", ["600", timedelta(minutes=10), float("inf"), "inf", "none"])
def test_another_timeout_is_the_same_run(given):
    fit(own(), in_order(table()))
    assert len(fit(own(), in_order(table()), stall_timeout=given, max_epochs=2).updates) == 12

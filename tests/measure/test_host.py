"""A CPU measured as a training step meets it."""

import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from harness.measure.host import cores, own_cores
from harness.measure.job import Job
from harness.measure.machine import this_machine
from harness.measure.pool import Pool
from harness.measure.runner import Runner
from harness.measure.timers import CpuTimer, Trial
from support import command, instance_of, small_llama, tensor, write_spec


@pytest.fixture
def job():
    return Job(instance_of("F.relu", tensor(8)))


@pytest.mark.parametrize("seconds", [0, 10])
@pytest.mark.parametrize(("warm_us", "added_us"), [(10, 70), (5000, 70), (50_000, None)])
def test_what_cold_caches_add_is_stored_beside_the_warm_time(
    monkeypatch, job, warm_us, added_us, seconds
):
    host = Mock(now=0.0, cold=True)

    def run():
        host.now += (warm_us + 70 * host.cold) / 1e6
        host.cold = False

    def evict():
        host.now, host.cold = host.now + 2e-3, True

    monkeypatch.setattr(Job, "trial", lambda *_: Trial(run))
    runner = Runner(this_machine(), lambda: CpuTimer(lambda: host.now), lambda: 2**32, evict=evict)
    row = runner.measure(job, seconds)
    assert (row.time_us, row.launch_us) == pytest.approx((warm_us, added_us))


@pytest.mark.parametrize(
    ("others", "kept_us"),
    [({"time_us": 9.0}, 9), ({"time_us": 9.0, "status": "fitted"}, 5), ({"status": "failed"}, 5)],
)
def test_of_workers_in_step_the_slowest_counts(monkeypatch, job, others, kept_us):
    own = job.record("measured", time_us=5.0)
    rows = iter([own, replace(own, **{"time_us": None} | others)])
    monkeypatch.setattr(
        "harness.measure.pool.Worker", lambda _: Mock(**{"run.return_value": next(rows)})
    )
    [row] = Pool([this_machine()] * 2, in_step=True).measure_all([job], 10)
    assert row.time_us == kept_us


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or len(cores()) < 2, reason="needs cores")
def test_ranks_keep_to_cores_of_their_own_if_those_suffice(monkeypatch):
    def used():
        return {frozenset(os.sched_getaffinity(each.id)) for each in psutil.Process().threads()}

    whole, shares = frozenset(cores()), []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    for rank in range(2):
        with own_cores(rank, 2):
            shares += used()
    first, second = shares
    assert (len(first), first & second, used()) == (len(whole) // 2, set(), {whole})
    monkeypatch.setattr(torch, "get_num_threads", lambda: len(whole))
    with own_cores(0, 2):
        assert used() == {whole}


def test_rows_without_a_cold_start_are_named_and_a_larger_budget_retakes_them(quick):
    path = write_spec(**small_llama({"layers": 1}, {"seq": 8}, plan={"micro_batch": 1}))

    def run(budget):
        words = "--device", "local", "--costs", "old.sqlite", "--budget", budget, "--json"
        data = command("run", path, *words).json
        return data["measured"]["new"], "rows lack what" in Path(data["report"]).read_text()

    new, warned = run(100)
    assert not warned
    with closing(sqlite3.connect("old.sqlite")) as table, table:
        table.execute("UPDATE measurements SET launch_us = NULL")
        table.execute("UPDATE sets SET revision = revision + 1")
    assert run(100) == (0, True)
    assert run(200)[0] > new / 2

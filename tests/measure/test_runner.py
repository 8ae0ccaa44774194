"""The runner's decisions, on a simulated machine whose true times are known."""

from dataclasses import replace

import pytest
import torch

from harness.measure.job import Job, jobs_of
from harness.measure.machine import this_machine
from harness.measure.record import Machine
from harness.measure.runner import Runner
from harness.measure.timers import CpuTimer, Trial
from harness.ops.kinds import footprint_bytes
from harness.ops.samples import sample_operands
from support import in_process_pool, instance_of
from support import tensor as T

GIB = 2**30


class Simulated:
    """An op takes 20 µs and its work at these rates; its first run takes half a second more."""

    def __init__(self, monkeypatch, flops_per_s, free=16 * GIB):
        self.now, self.flops_per_s, self.largest, self.loaded = 0.0, flops_per_s, 0, False
        monkeypatch.setattr(Job, "trial", lambda job, *_: self.trial(job))
        machine = Machine("simulated", "cpu", free, {})
        self.runner = Runner(machine, lambda: CpuTimer(lambda: self.now), lambda: free)
        monkeypatch.setattr("harness.measure.runner.peak_bytes", lambda run, _: run() or 0)
        self.pool = in_process_pool(self.runner, lambda: self.now)

    def true_us(self, job):
        return 20 + 1e6 * (job.work.flops / self.flops_per_s or job.work.bytes / 1e10)

    def trial(self, job):
        self.largest = max(self.largest, footprint_bytes(job.instance, gpu=False))

        def run():
            self.now += self.true_us(job) / 1e6 + 0.5 * (not self.loaded)
            self.loaded = True

        return Trial(run)


def linear(m, n=4096, k=4096):
    return instance_of("F.linear", T(m, k, dtype="bf16"), T(n, k, dtype="bf16"))


@pytest.mark.parametrize("flops_per_s", [2e9, 5e11])
@pytest.mark.parametrize("seconds", [2, 60])
def test_the_budget_is_kept_on_slow_and_fast_machines(monkeypatch, flops_per_s, seconds):
    machine = Simulated(monkeypatch, flops_per_s)
    jobs = [job for m in (8, 512, 8192, 32768) for job in jobs_of(linear(m))]
    rows = {row.key: row for row in machine.pool.measure_all(jobs, seconds)}
    assert machine.now <= seconds
    for job in jobs:
        assert rows[job.key].time_us == pytest.approx(machine.true_us(job), rel=0.02)
        if machine.true_us(job) > seconds * 1e6:
            assert rows[job.key].status == "fitted"
            assert rows[job.key].scale > 1
        if machine.true_us(job) < seconds * 1e3:
            assert rows[job.key].status == "measured"


def test_the_warm_up_is_not_a_sample(monkeypatch):
    machine, job = Simulated(monkeypatch, 1e11), Job(linear(8, 8, 8))
    assert max(machine.runner.measure(job, 10).samples_us) == pytest.approx(machine.true_us(job))


def test_what_the_budget_does_not_reach_is_skipped(monkeypatch):
    rows = Simulated(monkeypatch, 1e11).pool.measure_all([Job(linear(8)), Job(linear(16))], 0.1)
    assert [(row.status, row.note) for row in rows][1] == ("skipped", "the budget ran out")


def test_an_op_beyond_the_memory_is_skipped_and_the_run_goes_on(monkeypatch):
    machine, huge = Simulated(monkeypatch, 1e11), T(1, 131072, 28672, dtype="bf16")
    jobs = [Job(instance_of("torch.mul", huge, huge)), Job(linear(8))]
    skipped, measured = machine.pool.measure_all(jobs, 10)
    assert (skipped.status, skipped.time_us, measured.status) == ("skipped", None, "measured")
    assert skipped.note == "it needs 42.0 GiB, and 16.0 GiB are free for it"


def test_a_large_op_takes_only_a_part_of_the_hosts_memory(monkeypatch):
    machine = Simulated(monkeypatch, 1e11)
    row = machine.runner.measure(Job(instance_of("F.relu", T(2**15, 2**14))), 1000)
    assert (row.status, machine.largest) == ("fitted", 2 * GIB)


@pytest.mark.parametrize(
    ("error", "status"),
    [(RuntimeError("no kernel\nstack"), "failed"), (torch.OutOfMemoryError(), "skipped")],
)
def test_an_error_costs_only_its_op(error, status):
    def function(_):
        raise error

    good = instance_of("F.relu", T(4))
    bad = replace(good, call=replace(good.call, op=replace(good.call.op, function=function)))
    rows = list(in_process_pool(Runner.on(this_machine())).measure_all([Job(bad), Job(good)], 5))
    assert [row.status for row in rows] == [status, "measured"]
    assert "\n" not in rows[0].note


def test_an_in_place_op_gets_fresh_values_each_time():
    trial = Job(instance_of("Tensor.exp_", T(64))).trial("cpu")
    results = []
    for _ in range(3):
        trial.reset()
        results.append(trial.run())
    torch.testing.assert_close(results[0], results[2])
    assert results[0].data_ptr() != results[2].data_ptr()


def test_backward_computes_every_gradient():
    gradients = Job(instance_of("F.linear", T(4, 8), T(6, 8)), backward=True).trial("cpu").run()
    assert [each.shape for each in gradients] == [(4, 8), (6, 8)]


def test_inputs_are_random_and_valid():
    call = instance_of("F.embedding", T(4096, dtype="int64"), T(3000, 1024, dtype="bf16")).call
    indices, weight = sample_operands(call, "cpu")
    assert (0 <= indices.min() < 10, 2990 < indices.max() < 3000) == (True, True)
    assert weight.float().std().item() == pytest.approx(1, rel=0.01)
    assert len(weight.detach().unique(dim=0)) == 3000

"""How long a step lasts on an accelerator, on made-up events. Times are microseconds."""

import random

import pytest

from tests.attribution.made_up import own
from trainer_plugins.attribution.assemble import Draft
from trainer_plugins.attribution.events import LAUNCH, OP, SCOPE, DeviceWork, Events, Span, Stretch
from trainer_plugins.attribution.sweep import Attribution
from trainer_plugins.report.format import Context, ReportData
from trainer_plugins.reports import Report

US = 1000
OUTSIDE = ("(outside)", "other")


class Loop:
    """A host and a device with one queue."""

    def __init__(self):
        self.events, self.now, self.free_at = Events(1), 0, 0

    def stretch(self, step, length, weight=1):
        self.events.stretches.append(Stretch(self.now * US, (self.now + length) * US, step, weight))

    def launch(self, host, device, name="gemm", delay=0):
        link, start = len(self.events.device_work), max(self.now, self.free_at) + delay
        self.events.spans.append(
            Span(LAUNCH, "cudaLaunchKernel", 1, self.now * US, self.now * US + 1, correlation=link)
        )
        self.events.device_work.append(DeviceWork(name, start * US, (start + device) * US, link))
        self.now, self.free_at = self.now + host, start + device

    def compute(self, step, host, device, weight=1):
        self.stretch(step, host, weight)
        self.events.spans.append(Span(OP, "aten.mm", 1, self.now * US, (self.now + host) * US))
        self.launch(host, device)

    def fetch(self, step, length):
        self.stretch(step, length)
        edges = self.now * US, (self.now + length) * US
        self.events.spans.append(Span(SCOPE, "", 1, *edges, layer="(outside)", phase="data"))
        self.now += length

    def wait(self):
        self.now = max(self.now, self.free_at)

    def report(self, live=True, **context):
        totals = Attribution(lambda _: False, live=live)
        draft = Draft(ReportData(context=Context(device="cuda", **context)))
        totals.feed(self.events)
        draft.add_times(totals, sorted(totals.steps))
        return Report(draft.finish([]))


def times(report):
    return report.step_us, report.device_time.busy_us, report.device_time.idle_us


def steps(*, loader=0, waits=False, host=38_000):
    loop = Loop()
    for step in range(3):
        loop.fetch(step, loader)
        loop.compute(step, host, 105_000)
        if waits:
            loop.wait()
    return loop


@pytest.mark.parametrize("live", [True, False])
def test_wait_after_a_step_belongs_to_that_step(live):
    report = steps(waits=True).report(live)
    assert (times(report), report.context.step_times_us) == ((105_000, 105_000, 0), [105_000] * 3)
    assert own(report, "sync_us") == {OUTSIDE: 105_000 - 38_000}
    assert report.findings() == []


@pytest.mark.parametrize(("loader", "host"), [(0, 5_000), (0, 38_000), (0, 100_000), (50_000, 5_000)])
def test_a_host_that_runs_ahead_leaves_each_step_as_long_as_its_kernels(loader, host):
    assert steps(loader=loader, host=host).report().context.step_times_us == [105_000] * 3


def test_a_host_that_waits_for_the_step_before_gives_the_last_wait_to_the_first_step():
    loop = Loop()
    for step in range(3):
        loop.fetch(step, max(0, loop.free_at - loop.now))
        loop.compute(step, 20, 100)
    assert loop.report().context.step_times_us == [100] * 3


def test_queue_that_outlasts_the_last_step_counts_with_its_gaps():
    loop = Loop()
    loop.stretch(0, 100)
    loop.launch(50, 120)
    loop.launch(50, 10, delay=10)
    assert times(loop.report()) == (140, 130, 10)


def test_time_between_steps_is_no_steps_once_the_device_is_done():
    loop = Loop()
    for step in range(2):
        loop.compute(step, 10, 30)
        loop.now += 500
    assert times(loop.report()) == (30, 30, 0)


@pytest.mark.parametrize(
    ("loader", "waits", "step", "saved"),
    [(250_000, True, 355_000, 250_000), (250_000, False, 288_000, 183_000), (50_000, False, 105_000, None)],
)
def test_loader_costs_what_the_queue_does_not_hide(loader, waits, step, saved):
    report = steps(loader=loader, waits=waits).report(plain_step_us=38_000)
    assert report.step_us == step
    assert {row["kind"]: row["saves_us"] for row in report.findings()} == ({"input_bound": saved} if saved else {})


def test_loader_that_only_shows_because_recording_slows_the_host_is_no_finding():
    assert steps(loader=60_000, host=120_000).report(plain_step_us=40_000).findings() == []


@pytest.mark.parametrize("waits", [True, False])
def test_sampled_step_that_the_device_holds_up_lasts_as_long_as_its_kernels(waits):
    loop = Loop()
    loop.compute(0, 30, 105, weight=7)
    for _ in range(6):
        if waits:
            loop.wait()
        loop.launch(10, 105)
    loop.compute(0, 30, 105)
    report = loop.report()
    assert (times(report), report.totals()["device_us"]) == (pytest.approx((840, 840, 0)), 840)


def test_sampled_step_that_the_host_holds_up_keeps_its_fetches_and_its_length():
    loop = Loop()
    loop.compute(0, 30, 5, weight=7)
    for _ in range(6):
        loop.fetch(0, 100)
        loop.launch(10, 5)
    loop.compute(0, 30, 5)
    report = loop.report()
    assert times(report) == pytest.approx((720, 40, 680))
    assert own(report, "host_us") == {("(outside)", "data"): 600, ("(outside)", "forward"): pytest.approx(120)}


def test_communication_is_exposed_only_while_nothing_computes():
    work = [("gemm", 10, 40), ("ncclKernel", 30, 70), ("gemm", 50, 55)]
    loop = Loop()
    loop.stretch(0, 100)
    loop.events.device_work = [DeviceWork(name, start * US, end * US, None) for name, start, end in work]
    report = loop.report()
    assert (times(report), report.device_time.exposed_communication_us) == ((100, 60, 40), 10 + 15)


@pytest.mark.parametrize("seed", range(40))
def test_times_agree_with_counting_each_microsecond_and_add_up(seed):
    rng, loop, in_step = random.Random(seed), Loop(), set()
    for step in range(3):
        start, count = loop.now, rng.randint(1, 4)
        loop.stretch(step, 10 * count)
        for _ in range(count):
            loop.free_at -= rng.choice([0, 0, 7])  # as on another stream
            loop.launch(10, rng.randint(1, 40), rng.choice(["gemm", "nccl"]), delay=rng.randrange(4))
        in_step |= set(range(start, max(loop.now, *(work.end // US for work in loop.events.device_work[-count:]))))
        loop.now += rng.choice([0, 15, 200])
    running = [{work.name for work in loop.events.device_work if work.start <= now * US < work.end} for now in in_step]
    report = loop.report(live=False)
    expected = len(in_step), sum(map(bool, running)), running.count(set()), running.count({"nccl"})
    assert [3 * time for time in (*times(report), report.device_time.exposed_communication_us)] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("seed", range(60))
def test_parts_of_any_live_window_add_up_to_its_step(seed):
    rng, loop = random.Random(seed), Loop()
    for step in range(rng.randint(1, 4)):
        loop.fetch(step, rng.choice([0, 30, 300]))
        skipped = rng.choice([0, 0, 5])
        loop.compute(step, rng.randint(1, 90), rng.randint(1, 90), weight=1 + skipped)
        for _ in range(skipped):
            loop.launch(rng.randint(1, 90), rng.randint(1, 90))
        loop.compute(step, rng.randint(1, 90), rng.randint(1, 90))
        if rng.random() < 0.5:
            loop.wait()
    report = loop.report()
    step, busy, idle = times(report)
    kernels = sum(work.end - work.start for work in loop.events.device_work) / US
    assert (busy + idle, busy * report.timed_steps) == (step, pytest.approx(kernels))
    assert sum(own(report, "host_us").values()) == pytest.approx(step)
    assert step * report.timed_steps <= max(loop.now, loop.free_at) + 1e-6

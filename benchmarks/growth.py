"""How memory and time grow. Peak memory is per process, so each case has one of its own. Linux only."""

import gc
import logging
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.overhead import capture, plain, torch_profiler
from benchmarks.workloads import DEEP, show
from trainer_plugins import LayerProfiler
from trainer_plugins.monitor.room import trim_heap

SMALL = DEEP.but(layers=4)
MOST = 11


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def peak_extra(function):
    """Megabytes by which resident memory rose, at its highest, while `function` ran."""
    gc.collect()
    trim_heap()  # What an earlier capture has freed would hide much of a small one.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    result = function()
    return resident("VmHWM") - before, result


def warmed_up(workload):
    logging.getLogger("trainer_plugins").setLevel(logging.WARNING)
    capture(*DEEP.but(layers=1).build())
    model, step = workload.build()
    plain(step, 2)
    return model, step


def ours(workload, rounds=0, **options):
    """Peak extra megabytes, the median seconds of `rounds` more captures, and the report's notes."""
    model, step = warmed_up(workload)
    megabytes, (_, report, _) = peak_extra(lambda: capture(model, step, **options))
    assert report.timed_steps
    times = [capture(model, step, **options)[0] for _ in range(rounds)]
    return megabytes, statistics.median(times or [0]), report.notes


def theirs(steps):
    step = warmed_up(DEEP)[1]
    return peak_extra(lambda: torch_profiler(step, steps))[0]


def one_run(steps, *, capturing):
    """Peak extra megabytes and processor seconds of a run that is all captures or all empty steps, and its verdict."""
    model, step = warmed_up(DEEP.but(layers=1))
    batch, schedule = {"input_ids": DEEP.tokens()}, range(0, steps, 4) if capturing else [0]

    def run():
        began = time.process_time()
        with LayerProfiler(
            model, steps=list(schedule), triggers=not capturing, log_dir=folder, strict=True
        ) as profiler:
            profiler._monitor.request = lambda *_, **__: None
            for _ in range(steps):
                with profiler.step(batch):
                    if profiler.capturing:
                        step()
        profiler.run.verdict()
        return time.process_time() - began

    with tempfile.TemporaryDirectory() as folder:
        return peak_extra(run)


def tenfold(what, small, large):
    show(f"Ten times the {what}: time, from {small[1]:.2f} s", [large[1] / small[1]], at_most=MOST)
    show(f"Ten times the {what}: memory, from {small[0]:.0f} MB", [large[0] / small[0]], at_most=MOST)


def alone(function, *args, **kwargs):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.overhead"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(function, *args, **kwargs).result()


def main():
    window, their_window = alone(ours, DEEP)[0], alone(theirs, 3)
    show("Peak extra memory in a window, deep", [window], " MB")
    show("The same against torch.profiler's over 3 steps", [window / their_window], at_most=0.5)
    show("The same against torch.profiler's over 1 step", [window / alone(theirs, 1)])
    small = alone(ours, SMALL, 5)
    for what, workload in (("layers", SMALL.but(layers=40)), ("micro-batches", SMALL.but(micro_batches=10))):
        tenfold(what, small, alone(ours, workload, 3))
    tenfold("captures", *(alone(one_run, 4 * count, capturing=True) for count in (30, 300)))
    tenfold("steps", *(alone(one_run, count, capturing=False) for count in (50_000, 500_000)))
    megabytes, _, notes = alone(ours, DEEP.but(micro_batches=64))
    show("Peak extra memory, deep with 64 micro-batches", [megabytes], " MB", at_most=1000)
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()

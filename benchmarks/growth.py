"""How a capture's memory and time grow. Peak memory is per process, so each case has one of its own. Linux only."""

import gc
import logging
import multiprocessing
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.overhead import capture, plain, torch_profiler
from benchmarks.workloads import DEEP, show

SMALL = DEEP.but(layers=4)


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def peak_extra(function):
    """Megabytes by which resident memory rose, at its highest, while `function` ran."""
    gc.collect()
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


def many_captures():
    model, step = warmed_up(SMALL)
    levels = []
    for _ in range(100):
        capture(model, step)
        levels.append(resident())
    return [levels[index - 1] for index in (10, 50, 100)]


def alone(function, *args, **kwargs):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def main():
    window, their_window = alone(ours, DEEP)[0], alone(theirs, 3)
    show("Peak extra memory in a window, deep", [window], " MB")
    show("The same against torch.profiler's over 3 steps", [window / their_window], at_most=0.5)
    show("The same against torch.profiler's over 1 step", [window / alone(theirs, 1)])
    small = alone(ours, SMALL, 5)
    for what, workload in (("layers", SMALL.but(layers=40)), ("micro-batches", SMALL.but(micro_batches=10))):
        large = alone(ours, workload, 3)
        show(f"Ten times the {what}: time", [large[1] / small[1]], at_most=12)
        show(f"Ten times the {what}: memory", [large[0] / small[0]], at_most=12)
    megabytes, _, notes = alone(ours, DEEP.but(micro_batches=64))
    show("Peak extra memory, deep with 64 micro-batches", [megabytes], " MB", at_most=1000)
    print(*notes, sep="\n")
    print("Resident MB after 10, 50 and 100 captures:", *(f"{level:.0f}" for level in alone(many_captures)))


if __name__ == "__main__":
    main()

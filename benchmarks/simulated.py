"""A default capture on the tests' simulated accelerator. It needs g++."""

import argparse
import gc
import logging

from benchmarks.overhead import capture
from benchmarks.workloads import DEEP, MID, seconds, show
from tests.accelerator import simulated
from trainer_plugins.capture import native


def record_only(model, step):
    for steps, all_of_it in ((1, True), (2, False)):
        native.start_profiler(model.device, ops=all_of_it, shapes=all_of_it, memory=all_of_it)
        for _ in range(steps):
            step()
        native.stop_profiler()


def extra_steps(what, workload, rounds, at_most, with_floor=False):
    model, step = workload.but(device=simulated.NAME).build()

    def plain():
        return seconds(lambda: [step() for _ in range(3)]) / 3

    step()
    capture(model, step)
    extra, floors, plains = [], [], [plain()]
    for _ in range(rounds):
        gc.collect()
        whole, report, _ = capture(model, step)
        plains.append(plain())
        extra.append(whole / (plains[-2] + plains[-1]) * 2 - 4)
        if with_floor:
            floors.append(seconds(record_only, model, step) / plains[-1] - 3)
    busy = report.device_time.busy_us / 1e6 / plains[-1]
    show(f"A plain step, {what} (device busy: {busy:.0%})", [each * 1000 for each in plains], " ms")
    show(f"A whole default capture, in extra steps, {what}", extra, "", at_most=at_most)
    if floors:
        show("  Its floor: the same two recordings, with nothing read", floors, "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    logging.getLogger("trainer_plugins").setLevel(logging.WARNING)
    simulated.register()
    simulated.configure(flops_per_s=1e13)
    extra_steps("deep and launch-bound", DEEP, rounds, at_most=12, with_floor=True)
    simulated.configure(flops_per_s=5e10)  # Slower than the CPU that computes its values.
    extra_steps("mid on a busy device", MID, rounds, at_most=1)

"""Reports of single ranks, written out by hand or drawn at random."""

import random
from collections.abc import Iterable, Mapping

from trainer_plugins.report.format import (
    DEVICE_METRICS,
    HOST_METRICS,
    MODEL,
    OUTSIDE,
    PHASES,
    UNKNOWN,
    Cell,
    Context,
    DeviceTime,
    Layer,
    Memory,
    MemoryRow,
    OpRow,
    Owner,
    ReportData,
    Signature,
    TimingRow,
)

NO_DEVICE = dict.fromkeys(DEVICE_METRICS, "no work ran on an accelerator")


def tree_of(names: Iterable[str]) -> list[Layer]:
    layers = {MODEL: Layer(MODEL, None, "Net")}
    for name in names:
        if name not in (MODEL, OUTSIDE, UNKNOWN):
            parts = name.split(".")
            for length in range(1, len(parts) + 1):
                path = ".".join(parts[:length])
                layers.setdefault(path, Layer(path, ".".join(parts[: length - 1]), "Module"))
    return [*layers.values(), Layer(OUTSIDE, None, ""), Layer(UNKNOWN, None, "")]


def timed(rank: int, times: Mapping[Owner, float], *, idle: Iterable[str] = (), steps: int = 2) -> ReportData:
    """A rank whose layers took these microseconds in every step. It also holds the `idle` layers."""
    step_us = sum(times.values())
    return ReportData(
        step=5,
        timed_steps=steps,
        step_us=step_us,
        unmeasured=dict(NO_DEVICE),
        context=Context(rank=rank, step_times_us=[step_us] * steps, outlined=[False] * steps),
        layers=tree_of([*(layer for layer, _ in times), *idle]),
        cells=[Cell(layer, phase, {"host_us": time}, [time] * steps) for (layer, phase), time in times.items()],
    )


def untimed(data: ReportData, reason: str) -> ReportData:
    data.unmeasured |= dict.fromkeys((*HOST_METRICS, "step_us"), reason)
    data.timed_steps, data.step_us, data.timings, data.device_time = 0, None, [], None
    data.context.step_times_us, data.context.outlined = [], []
    for cell in data.cells:
        cell.steps_us = []
        cell.values = {name: value for name, value in cell.values.items() if name not in data.unmeasured}
    return data


def tensor(*shape: int, dtype: str | None = "float32") -> dict[str, object]:
    return {"shape": list(shape), "dtype": dtype}


def drawn(rank: int, draw: random.Random, *, on_device: bool = False) -> ReportData:
    """A rank that differs from its fellows in every field, with ties, and floats whose sums round."""

    def amount() -> float:
        return draw.choice([0.0, 1.0, 0.1, 1e16, 1e-12, draw.random() * 1000, draw.random() * 1000])

    names = [name for name in ("embed", "h.0.fc", "h.1.fc", "h.1.act", "h.10.fc", "head") if draw.random() < 0.7]
    steps = draw.randint(1, 3)
    owners = [(layer, phase) for layer in (MODEL, OUTSIDE, *names) for phase in PHASES[1:6] if draw.random() < 0.4]
    data = timed(rank, {owner: amount() for owner in owners}, idle=names, steps=steps)
    data.extra_metrics = draw.choice([["joules"], ["joules"], ["joules", "cells"], []])
    data.notes = draw.sample(["First note.", "Second note.", "Third note."], draw.randint(0, 3))
    data.uncounted_ops = sorted(draw.sample(["my.a", "my.b"], draw.randint(0, 2)))
    data.sources = draw.sample(["a.py:1", "a.py:2", "b.py:3"], 3)
    data.kernel_names = draw.sample(["gemm", "ncclAllReduce"], 2)
    data.signatures = [
        Signature(op, {"self": tensor(draw.randint(1, 3)), "fill": float("-inf")}, [], {"flops": 0, "bytes": 4})
        for op in draw.sample(["aten.mm.default", "aten.add.Tensor", "c10d.allreduce_.default"], 3)
    ]
    data.context.cost_us, data.context.plain_step_us = amount(), draw.choice([None, amount()])
    data.memory = Memory(peak_bytes=draw.choice([None, 10, 20]), rows=[MemoryRow(MODEL, rank)], peak_rank=rank)
    if on_device:
        data.unmeasured = {}
        data.device_time = DeviceTime(busy_us=amount(), idle_us=amount(), exposed_communication_us=amount())
    for cell in data.cells:
        cell.steps_us = [amount() for _ in range(steps)]
        cell.values |= {"calls": draw.randint(0, 2), "flops": draw.choice([0, 512, 2**50 + 1])}
        cell.values |= {name: draw.choice([None, amount(), amount()]) for name in data.extra_metrics}
        if on_device:
            cell.values["device_us"] = amount()
        if draw.random() < 0.7:
            data.ops.append(OpRow(cell.layer, cell.phase, draw.randrange(3), 2, draw.randrange(-1, 3), rank))
            timing = TimingRow(cell.layer, cell.phase, draw.randrange(3), 2, amount(), rank=rank)
            if on_device:
                timing.device_us, timing.kernel_names = amount(), {draw.randrange(2): amount()}
            data.timings.append(timing)
    if not on_device and draw.random() < 0.2:
        untimed(data, draw.choice(["another profiler was running", "window is 0"]))
    return data

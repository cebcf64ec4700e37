"""A made-up report of a stack of blocks, with round numbers.

Each block has `attn` (1 ms forward) and `mlp` (2 ms forward), and the head takes 4 ms. Backward doubles everything
but the op counts. A layer does 1 MFLOP for each millisecond, and the optimizer takes 5 ms.
"""

from trainer_plugins.report.format import (
    DEVICE_METRICS,
    Cell,
    Context,
    Layer,
    Memory,
    MemoryRow,
    OpRow,
    ReportData,
    Signature,
    TimingRow,
)

STEPS = 3


def tensor(*shape):
    return {"shape": list(shape), "dtype": "float32"}


def stack(blocks=4, step=5):
    data = ReportData(step=step, timed_steps=STEPS, sources=["model.py:12"])
    data.unmeasured = dict.fromkeys(DEVICE_METRICS, "no work ran on an accelerator")
    data.layers = [Layer("", None, "Net"), Layer("layers", "", "ModuleList")]
    inputs, costs = {"self": tensor(50, 100), "mat2": tensor(100, 100)}, {"flops": 10**6, "bytes": 80_000}
    data.signatures = [
        Signature("aten.mm.default", inputs, [tensor(50, 100)], costs),
        Signature("aten.mm", dict(inputs), [], dict(costs)),
    ]
    data.memory = Memory(source="allocator", peak_bytes=9_000_000, peak_owner=("head", "forward"))
    for index in range(blocks):
        name = f"layers.{index}"
        data.layers.append(Layer(name, "layers", "Block"))
        data.cells.append(Cell(name, "forward", {"calls": 1}))
        add_leaf(data, f"{name}.attn", name, "Attention", 1)
        add_leaf(data, f"{name}.mlp", name, "MLP", 2)
    add_leaf(data, "head", "", "Linear", 4)
    data.layers += [Layer("(outside)", None, ""), Layer("(unknown)", None, "")]
    data.cells.append(Cell("(outside)", "optimizer", {"ops": 10, "host_us": 5000.0}, [5000.0] * STEPS))
    data.step_us = blocks * 9000.0 + 12_000 + 5000
    data.context = Context(step_times_us=[data.step_us - 1000, data.step_us, data.step_us + 1000])
    return data


def add_leaf(data, name, parent, kind, ms):
    data.layers.append(Layer(name, parent, kind))
    data.memory.rows.append(MemoryRow(name, param_bytes=40_000, at_peak={"parameters": 40_000}))
    for phase, matmuls in (("forward", ms), ("backward", 2 * ms)):
        us, flops = 1000.0 * matmuls, 10**6 * matmuls
        values = {"ops": 1, "flops": flops, "timed_flops": flops, "host_us": us}
        values |= {"calls": 1, "retained_bytes": 20_000} if phase == "forward" else {}
        data.cells.append(Cell(name, phase, values, [us] * STEPS))
        data.ops.append(OpRow(name, phase, 0, matmuls, 0))
        data.timings.append(TimingRow(name, phase, 1, matmuls, us))


def cell(data, layer, phase="forward"):
    return next(cell for cell in data.cells if (cell.layer, cell.phase) == (layer, phase))


def delay(data, layer, extra_us, phase="forward"):
    """Add to a layer's time in each timed step."""
    slowed = cell(data, layer, phase)
    slowed.steps_us = [us + extra for us, extra in zip(slowed.steps_us, extra_us, strict=True)]
    slowed.values["host_us"] = sum(slowed.steps_us) / STEPS
    data.step_us += sum(extra_us) / STEPS


def rename(data, old, new):
    """Rename a leaf."""
    data.layers = [Layer(new, layer.parent, layer.type) if layer.name == old else layer for layer in data.layers]
    for row in (*data.cells, *data.ops, *data.timings, *data.memory.rows):
        row.layer = new if row.layer == old else row.layer

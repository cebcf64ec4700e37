"""Builds small Chrome traces in the form that torch.profiler writes. Times are microseconds."""

import json

MAIN, AUTOGRAD = 100, 101
NODE = "autograd::engine::evaluate_function: "


def event(category, name, start, end, thread=MAIN, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": thread,
        "ts": start,
        "dur": end - start,
        "args": args,
    }


def step(number, start, end):
    return event("user_annotation", f"ProfilerStep#{number}", start, end)


def module(name, start, end, thread=MAIN):
    return event("python_function", f"nn.Module: {name}", start, end, thread)


def op(name, start, end, thread=MAIN, sequence=None, shapes=None):
    args = {} if sequence is None else {"Sequence number": sequence, "Fwd thread id": 0}
    if shapes is not None:
        args |= {"Input Dims": shapes, "Input type": ["float"] * len(shapes)}
    return event("cpu_op", name, start, end, thread, **args)


def node(name, start, end, sequence, thread=AUTOGRAD, made_on=1):
    return event("cpu_op", NODE + name, start, end, thread, **{"Sequence number": sequence, "Fwd thread id": made_on})


def launch(correlation, start, thread=MAIN, name="cudaLaunchKernel", end=None):
    return event("cuda_runtime", name, start, end or start + 1, thread, correlation=correlation)


def kernel(name, correlation, start, end, category="kernel"):
    return {**event(category, name, start, end, 7, correlation=correlation, device=0, stream=7), "pid": 0}


def training_step(at=0, number=3, first=0):
    """A linear layer's forward (kernel: 10 µs) and backward (20 µs), then an update (5 µs). It lasts 100 µs."""
    return [
        step(number, at, at + 100),
        module("Net_0", at + 5, at + 30),
        module("Linear_0", at + 10, at + 25),
        op("aten::mm", at + 12, at + 20, sequence=first, shapes=[[2, 3], [3, 4]]),
        launch(first + 1, at + 14),
        kernel("gemm", first + 1, at + 20, at + 30),
        node("MmBackward0", at + 40, at + 60, first),
        op("aten::mm", at + 42, at + 50, AUTOGRAD, shapes=[[3, 2], [2, 4]]),
        launch(first + 2, at + 44, AUTOGRAD),
        kernel("gemm_t", first + 2, at + 50, at + 70),
        event("user_annotation", "Optimizer.step#SGD.step", at + 70, at + 90),
        op("aten::add_", at + 72, at + 80, shapes=[[3, 4], [3, 4]]),
        launch(first + 3, at + 74),
        kernel("add", first + 3, at + 80, at + 85),
    ]


def text(events, **header):
    return json.dumps({"schemaVersion": 1, **header, "traceEvents": events}, indent=1)


def write(path, events, **header):
    path.write_text(text(events, **header))
    return path


def own(report, metric):
    """Each layer and phase's own amount of a metric, where it is not zero."""
    return {(row["layer"], row["phase"]): value for row in report.layers() if (value := row[f"self_{metric}"])}

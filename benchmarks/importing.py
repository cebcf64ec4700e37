"""Time and peak memory of `trainer-plugins import` on large traces.

    python benchmarks/importing.py [--megabytes 250 500 1000]

Each trace is a made-up GPU run in the layout that kineto writes. Nearly every event in it has to be kept, where most of
a real trace with stacks is Python frames that are dropped, so this is a hard case for its size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

LAYERS = 200
MAIN, AUTOGRAD, STREAM = 4001, 4002, 7
KERNEL = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
SHAPES = {
    "Input type": ["c10::BFloat16"] * 2,
    "Input Strides": [[512, 1], [512, 1]],
    "Input Dims": [[64, 512], [512, 512]],
}


def event(category: str, name: str, thread: int, start: float, duration: float, **args: object) -> str:
    pid = 0 if thread == STREAM else MAIN
    head = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": thread, "ts": start, "dur": duration}
    return json.dumps({**head, "args": args})


def matmul(thread: int, start: float, correlation: int, **args: object) -> Iterator[str]:
    yield event("cpu_op", "aten::mm", thread, start, 12.5, **SHAPES, **args)
    yield event("cuda_runtime", "cudaLaunchKernel", thread, start + 4, 4.25, correlation=correlation)
    yield event("kernel", KERNEL, STREAM, start + 10, 8.125, correlation=correlation, device=0, stream=STREAM)


def step(number: int) -> Iterator[str]:
    start = 1.7e12 + number * LAYERS * 50
    yield event("user_annotation", f"ProfilerStep#{number}", MAIN, start, LAYERS * 50)
    for layer in range(LAYERS):
        sequence = number * LAYERS + layer
        forward, backward = start + 1 + layer * 20, start + (2 * LAYERS - layer) * 20
        yield event("python_function", f"nn.Module: Linear_{layer}", MAIN, forward, 18.5)
        yield from matmul(MAIN, forward + 2, 2 * sequence, **{"Sequence number": sequence, "Fwd thread id": 0})
        node = {"Sequence number": sequence, "Fwd thread id": 1}
        yield event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", AUTOGRAD, backward, 18.5, **node)
        yield from matmul(AUTOGRAD, backward + 2, 2 * sequence + 1)


def write_trace(path: Path, size: int) -> int:
    events = 0
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n')
        for number in count():
            lines = list(step(number))
            events += len(lines)
            file.write(("," if number else "") + ",\n".join(lines))
            if file.tell() >= size:
                break
        file.write("\n]}")
    return events


def run_import(trace: Path) -> tuple[float, int]:
    """Seconds and peak resident bytes of the whole command, loading torch included."""
    command = [sys.executable, "-m", "trainer_plugins", "import", str(trace), "--log-dir", str(trace.parent)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"The import failed with status {process.returncode}.")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 250, 500, 1000])
    print("| Trace | Events | Time | Peak memory |\n| ---: | ---: | ---: | ---: |")
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.json")
            events = write_trace(trace, megabytes * 10**6)
            seconds, peak = run_import(trace)
        print(f"| {megabytes:,} MB | {events:,} | {seconds:.1f} s | {peak / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()

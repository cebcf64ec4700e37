"""Model FLOPs utilisation: achieved FLOP/s against the device's peak, where that is known."""

import re
from collections import Counter

from trainer_plugins.report.format import RECOMPUTE, ReportData, TimingRow

_H100_SXM = {"float32": 67.0, "tf32": 494.5, "float16": 989.0, "bfloat16": 989.0, "float8": 1979.0}

# Dense TFLOP/s, without sparsity, by a pattern for the name that the driver reports. docs/gpu.md names the sources.
PEAK_TFLOPS: dict[str, dict[str, float]] = {
    r"\bB200\b": {"tf32": 1125.0, "float16": 2250.0, "bfloat16": 2250.0, "float8": 4500.0},
    r"\bH200$": _H100_SXM,
    r"\bH100.*(HBM3|SXM)": _H100_SXM,
    r"\bH100.PCIe": {"float32": 51.0, "tf32": 378.0, "float16": 756.0, "bfloat16": 756.0, "float8": 1513.0},
    r"\bA100\b": {"float32": 19.5, "tf32": 156.0, "float16": 312.0, "bfloat16": 312.0},
    r"\bL40S$": {"float32": 91.6, "tf32": 183.0, "float16": 362.0, "bfloat16": 362.0, "float8": 733.0},
    r"\bL4$": {"float32": 30.3, "tf32": 60.0, "float16": 121.0, "bfloat16": 121.0},
    r"\bT4$": {"float32": 8.1, "float16": 65.0},
    r"\bV100.SXM": {"float32": 15.7, "float16": 125.0},
    r"\bV100.PCIe": {"float32": 14.0, "float16": 112.0},
    r"\bMI300X\b": {"float32": 163.4, "tf32": 653.7, "float16": 1307.4, "bfloat16": 1307.4, "float8": 2614.9},
}

_TF32_KERNEL = re.compile(r"tf32|tensorop_s1688", re.IGNORECASE)
_FLOAT32_KERNEL = re.compile(r"sgemm|ffma|simt", re.IGNORECASE)


def _precision(data: ReportData, row: TimingRow) -> str | None:
    """What an op multiplied in. float32 tensors may go through TF32 units, whose peak is several times higher."""
    dtypes = [
        dtype
        for value in data.signatures[row.signature].inputs.values()
        if isinstance(value, dict) and "float" in (dtype := str(value.get("dtype")))
    ]
    if any(dtype.startswith("float8") for dtype in dtypes):
        return "float8"
    if dtypes[:1] != ["float32"]:
        return dtypes[0] if dtypes else None
    kernels = " ".join(data.kernel_names[index] for index in row.kernel_names)
    if _TF32_KERNEL.search(kernels) or data.context.tf32:
        return "tf32"
    return "float32" if data.context.tf32 is False or _FLOAT32_KERNEL.search(kernels) else None


def matmul_precision(data: ReportData) -> str | None:
    """The precision in which most of the timed FLOPs were done: a dtype's name, "tf32" or "float8"."""
    flops: Counter[str | None] = Counter()
    for row in data.timings:
        if cost := data.signatures[row.signature].costs.get("flops"):
            flops[_precision(data, row)] += round(cost * row.count)
    return flops.most_common(1)[0][0] if flops else None


def peak_flops(data: ReportData) -> float | None:
    """The device's peak FLOP/s for this step's matmuls: the `peak_flops` option, else the table's, else None."""
    if data.context.peak_flops:
        return data.context.peak_flops
    name = data.context.device_name.strip()
    if "MIG" in name:  # a slice of a device has an unknown share of its peak
        return None
    for pattern, peaks in PEAK_TFLOPS.items():
        if re.search(pattern, name, re.IGNORECASE):
            tflops = peaks.get(matmul_precision(data) or "")
            return None if tflops is None else tflops * 1e12
    return None


def mfu(data: ReportData) -> float | None:
    """The share of the peak that the step achieved, not counting recomputation. A lower bound if ops are uncounted."""
    if "timed_flops" in data.unmeasured or not data.step_us or (peak := peak_flops(data)) is None:
        return None
    flops = sum(cell.values.get("timed_flops") or 0 for cell in data.cells if cell.phase != RECOMPUTE)
    return flops / (data.step_us * 1e-6) / peak

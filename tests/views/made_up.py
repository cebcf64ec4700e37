"""A report of any size, of a made-up transformer on an accelerator, with every part that the page can show."""

import random

from trainer_plugins.report.format import (
    Cell,
    Context,
    CurvePoint,
    DeviceTime,
    Layer,
    Memory,
    MemoryRow,
    OpRow,
    ReportData,
    Signature,
    TimingRow,
)
from trainer_plugins.report.rank_format import CollectiveStat, Ranks, RankStat, RankSummary

# Each leaf of a block: its name, its class and its forward time in microseconds.
LEAVES = [
    *((f"attn.{name}", "Linear", 100.0) for name in ("q", "k", "v", "out")),
    ("attn.softmax", "Softmax", 60.0),
    ("mlp.up", "Linear", 400.0),
    ("mlp.act", "GELU", 40.0),
    ("mlp.down", "Linear", 300.0),
    ("norm", "LayerNorm", 20.0),
]
LAYERS_PER_BLOCK = len(LEAVES) + 3
SLOW_RANK_US = 30_000.0

_MATRIX = {"shape": [512, 1024], "dtype": "bfloat16"}
_MATMUL_FLOPS = 2 * 512 * 1024 * 1024
_OPS = {"Linear": "aten.mm", "Softmax": "aten._softmax", "GELU": "aten.gelu", "LayerNorm": "aten.native_layer_norm"}
_SMALL_OPS = ("aten.view", "aten.t", "aten.add")


def transformer(blocks: int, *, ranks: int = 1, step: int = 5) -> ReportData:
    """With several ranks, the last but one is slow in the last block, and the others wait for it."""
    draw = random.Random(step)
    data = ReportData(step=step, timed_steps=3, world_size=ranks, sources=["net.py:12"], kernel_names=["gemm_bf16"])
    data.layers = [Layer("", None, "Net"), Layer("h", "", "ModuleList")]
    signatures = {}
    for op in (*_OPS.values(), *_SMALL_OPS):
        costs = {"flops": _MATMUL_FLOPS * (op == "aten.mm"), "bytes": 2**21}
        signatures[op] = len(data.signatures)
        data.signatures.append(Signature(f"{op}.default", {"self": _MATRIX}, [_MATRIX], costs))
    for block in (f"h.{number}" for number in range(blocks)):
        data.layers += [Layer(block, "h", "Block"), Layer(f"{block}.attn", block, "Attention")]
        data.layers.append(Layer(f"{block}.mlp", block, "MLP"))
        for leaf, kind, us in LEAVES:
            name = f"{block}.{leaf}"
            data.layers.append(Layer(name, name.rpartition(".")[0], kind))
            for phase, times in (("forward", 1), ("backward", 2)):
                _add_work(data, name, phase, [signatures[op] for op in (_OPS[kind], *_SMALL_OPS)], times, us, draw)
            weights = 2**21 * (kind == "Linear")
            held = {"parameters": weights, "optimizer_state": 2 * weights, "activations": 2**20}
            data.memory.rows.append(MemoryRow(name, weights, weights, 2 * weights, held))
    data.layers.append(Layer("(outside)", None, ""))
    data.cells.append(Cell("(outside)", "optimizer", {"host_us": 90.0 * blocks, "device_us": 150.0 * blocks}))

    busy = sum(cell.values["device_us"] for cell in data.cells)
    data.step_us = sum(cell.values["host_us"] for cell in data.cells)
    data.device_time = DeviceTime(busy_us=busy, idle_us=data.step_us - busy, exposed_communication_us=0.0)
    data.context = Context(created=1e9 + step, device="cuda:0", device_name="NVIDIA A100", overhead=1.04)
    data.context.step_times_us = [data.step_us * share for share in (0.99, 1.0, 1.01)]
    data.memory = _memory(data.memory.rows, data.step_us)
    if ranks > 1:
        data.ranks = _ranks(data, blocks, draw)
    return data


def _add_work(
    data: ReportData, layer: str, phase: str, signatures: list[int], times: int, us: float, draw: random.Random
) -> None:
    device_us = us * times * draw.uniform(0.99, 1.01)
    flops, moved = data.signatures[signatures[0]].costs["flops"] * times, 2**21 * times * len(signatures)
    values = {"calls": int(phase == "forward"), "ops": times * len(signatures), "kernels": times}
    values |= {"flops": flops, "timed_flops": flops, "bytes": moved, "timed_bytes": moved}
    values |= {"host_us": 1.2 * device_us, "device_us": device_us}
    values |= {"allocated_bytes": 2**20, "retained_bytes": 2**20 * (phase == "forward")}
    data.cells.append(Cell(layer, phase, values, [device_us] * 3))
    data.ops += [OpRow(layer, phase, signature, times, 0) for signature in signatures]
    data.timings.append(TimingRow(layer, phase, signatures[0], times, device_us, device_us, 0.0, times, {0: device_us}))
    data.timings += [TimingRow(layer, phase, signature, times, 1.0, 0.0, 0.0, 0) for signature in signatures[1:]]


def _memory(rows: list[MemoryRow], step_us: float) -> Memory:
    peak = sum(sum(row.at_peak.values()) for row in rows)
    rising = rows[:: len(rows) // 250 + 1]
    levels = [(peak - (len(rising) - 1 - at) * 2**20, row.layer) for at, row in enumerate(rising)]
    path = [(*level, "forward") for level in levels] + [(*level, "backward") for level in levels[::-1]]
    curve = [CurvePoint(step_us * at / len(path), *point) for at, point in enumerate(path)]
    return Memory(source="allocator", peak_bytes=peak, peak_owner=(rows[-1].layer, "forward"), rows=rows, curve=curve)


def _ranks(data: ReportData, blocks: int, draw: random.Random) -> Ranks:
    slow, names = data.world_size - 2, [f"h.{number}" for number in range(blocks)][-64:]
    ranks = Ranks(blocks=[*names, "(outside)"])
    for rank in range(data.world_size):
        work = [round(3660 * draw.uniform(0.99, 1.01)) for _ in ranks.blocks]
        work[-2] += SLOW_RANK_US * (rank == slow)
        wait = [0.0] * len(names) + [SLOW_RANK_US * (rank != slow)]
        ranks.summaries.append(
            RankSummary(rank, data.step_us, sum(work), sum(wait), data.memory.peak_bytes, work, wait)
        )
    for cell in data.cells:
        for metric in ("host_us", "device_us", "self_host_us", "self_device_us"):
            mean = cell.values[metric.removeprefix("self_")]
            stat = RankStat(cell.layer, cell.phase, metric, data.world_size, 0.9 * mean, mean, 1.1 * mean, slow)
            ranks.stats.append(stat)
    ranks.collectives = [CollectiveStat("(outside)", "all_reduce", 4, 2**26, SLOW_RANK_US, SLOW_RANK_US, 0)]
    return ranks

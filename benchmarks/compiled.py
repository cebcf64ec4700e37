"""`inside_compiled` on a Llama under CPU Inductor: what it sees, cold and warm, and what it costs between captures."""

import logging
import statistics

import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks.workloads import DEEP, seconds, show
from trainer_plugins import LayerProfiler

WORKLOAD, WIDE, STEPS = DEEP.but(layers=3, batch=(4, 64)), "model.layers.1.mlp", 6


def compiled_llama(wide=False):
    model = WORKLOAD.model()
    if wide:
        config = type(model.config)(**model.config.to_dict() | {"intermediate_size": 8192})
        model.set_submodule(WIDE, LlamaMLP(config))
    return WORKLOAD.build(torch.compile(model))


def train(model, step, **options):
    with LayerProfiler(model, strict=True, **options) as profiler:
        for _ in range(STEPS):
            with profiler.step():
                step()
    return profiler.last_report


def what_it_sees(cache):
    torch._dynamo.reset()
    counters.clear()
    model, step = compiled_llama(wide=True)
    report = train(model, step, steps=[2], inside_compiled=True)
    assert bool(counters["aot_autograd"]["autograd_cache_hit"]) == (cache == "warm")
    kernels = [row for row in report.timings() if row["layer"] != "(outside)"]
    total = sum(row["host_us"] for row in kernels)
    below_root = sum(row["host_us"] for row in kernels if row["layer"] not in ("", "(unknown)"))
    wide = sum(row["host_us"] for row in kernels if row["layer"].startswith(WIDE))
    show(f"Kernel time with a layer below the root, {cache} cache", [below_root / total * 100], "%", at_least=95)
    show(f"Kernel time in the one MLP that is 64 times wider, {cache} cache", [wide / total * 100], "%", at_least=50)


def what_it_changes():
    """By default Inductor adds up an embedding's gradient on several threads, so even two plain runs can differ."""
    torch.use_deterministic_algorithms(True)
    torch._dynamo.reset()
    profiled, step = compiled_llama(wide=True)
    train(profiled, step, steps=[2], inside_compiled=True)
    torch._dynamo.reset()
    plain, step = compiled_llama(wide=True)
    for _ in range(STEPS):
        step()
    torch.use_deterministic_algorithms(False)
    same = all(map(torch.equal, plain.parameters(), profiled.parameters()))
    print("Weights equal those of the same compiled run without the profiler:", same)


def what_it_costs(rounds=15):
    """The models differ in class so that each gets its own generated code; only the first has the option."""
    torch._dynamo.reset()
    (model, announcing), plain = compiled_llama(), WORKLOAD.model()
    train(model, announcing, steps=[2], inside_compiled=True)
    plain.__class__ = type("Plain", (type(plain),), {})
    silent = WORKLOAD.build(torch.compile(plain))[1]
    silent()
    ratios = []
    for _ in range(rounds):
        pairs = [(seconds(announcing), seconds(silent)) for _ in range(40)]
        with_option, without = map(statistics.median, zip(*pairs, strict=True))
        ratios.append(with_option / without)
    show("An uncaptured step, against one compiled without the option", ratios, at_most=1.02)


def main():
    logging.getLogger("trainer_plugins").setLevel(logging.ERROR)
    with fresh_cache():
        what_it_sees("cold")
        what_it_sees("warm")
        what_it_changes()
        what_it_costs()


if __name__ == "__main__":
    main()

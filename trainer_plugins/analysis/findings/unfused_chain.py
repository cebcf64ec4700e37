"""A run of elementwise ops reads and writes a whole tensor at each op, where one kernel would do so once."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise

from trainer_plugins.analysis import changes
from trainer_plugins.analysis.changes import Change
from trainer_plugins.analysis.findings.finding import Finding, label
from trainer_plugins.analysis.findings.relief import relief
from trainer_plugins.analysis.findings.survey import MIN_HOST_US, Survey
from trainer_plugins.report import units
from trainer_plugins.report.format import BACKWARD, FORWARD, OUTSIDE, RECOMPUTE, UNKNOWN, OpRow, Signature
from trainer_plugins.report.signatures import op_name, tensor_bytes, tensors

# Two ops are a residual, a gate or a scale, which every model has.
MIN_OPS = 3
MIN_TIME_SHARE = 0.15
MIN_DEVICE_SHARE = 0.10
MIN_PEAK_SHARE = 0.15
# A chain that torch has one kernel for is cured in one line, with no compiler.
MIN_PEAK_SHARE_OF_KNOWN = 0.08
MIN_BYTES = 1_000_000

_ARITHMETIC = frozenset(
    """abs add addcdiv addcmul amax amin clamp clamp_max clamp_min cos div elu erf erfc exp expm1 ge gelu gt hardsigmoid
    hardswish hardtanh le leaky_relu lerp linalg_vector_norm log log1p lt masked_fill maximum mean minimum mish mul neg
    pow reciprocal relu rsqrt rsub sgn sigmoid sign silu sin softplus sqrt std sub sum tanh threshold var var_mean
    where""".split()  # noqa: SIM905
)
# These fuse too, but make no chain on their own: autocast and attention have several in a row.
_COPIES = frozenset(("_to_copy", "cat", "clone", "copy", "flip", "select", "slice", "stack"))
_PASS = (FORWARD, BACKWARD, RECOMPUTE)
_GELU_CUBIC = 0.044715
_ONLINE_SOFTMAX = {"amax", "exp", "maximum"}
_STATISTICS, _ROOTS = {"mean", "var", "var_mean", "std"}, {"rsqrt", "sqrt", "std"}
_GELU, _RMS_NORM, _ROTARY = "GELU", "an RMS norm", "a rotary embedding"
_ONE_KERNEL = "Use the one kernel with the same formula"


@dataclass
class _Chain:
    """One layer's. `share` is its part of the layer's elementwise traffic, and `is_all` says that the layer is it."""

    rows: list[OpRow]
    ops: float
    tensor_bytes: int
    passes: float
    share: float = 1.0
    is_all: bool = False


def unfused_chain(survey: Survey) -> Iterator[Finding]:
    chains = _chains(survey)
    # The same code can serve under several names, as a block's two norms do.
    groups = defaultdict(list)
    for layer, chain in chains.items():
        kind = survey.tree.layers[layer].type if layer in survey.tree.layers else ""
        groups[kind, frozenset(_name(survey, row) for row in chain.rows) & _ARITHMETIC].append(layer)
    times = _times(survey, chains) if chains else {}
    for (_, names), layers in groups.items():
        first = max((chains[layer] for layer in layers), key=lambda chain: chain.tensor_bytes)
        time = survey.at_most_all(sum(times[layer] for layer in layers))
        is_slow = survey.of_step(time) >= (MIN_DEVICE_SHARE if survey.on_device else MIN_TIME_SHARE)
        is_slow &= survey.on_device or time >= MIN_HOST_US
        whole = dict.fromkeys((layer for layer in layers if chains[layer].is_all), 1.0)
        held = relief(survey.data.memory, whole, spares_outputs=True) if whole else 0
        what, kernel = _formula(survey, first, names)
        least = MIN_PEAK_SHARE_OF_KNOWN if kernel else MIN_PEAK_SHARE
        if not is_slow and (held < MIN_BYTES or survey.of_peak(held) < least):
            continue
        sentence, change = _advice(survey, layers, first, what, kernel)
        takes = f" That takes {units.duration(time)} of a {units.duration(survey.step_us)} step." if time else ""
        yield Finding(
            kind="unfused_chain",
            layers=layers,
            source=survey.source(first.rows),
            evidence=f"In {label(layers)}, {what} runs as {round(first.ops)} separate ops ({', '.join(sorted(names))}) "
            f"over a tensor of {units.size(first.tensor_bytes)}.{takes}",
            change=f"{sentence} Results then differ by rounding.",
            settings=change.settings,
            saves_us=time * (1 - 1 / first.passes) or None,
            saves_bytes=held or None,
        )


@lru_cache(maxsize=4096)
def _base(op: str) -> str:
    """`tanh` for `aten.tanh_.default` and for `aten.tanh_backward`."""
    return op_name(op).removeprefix("aten.").removesuffix("_").removesuffix("_backward")


def _name(survey: Survey, row: OpRow) -> str:
    return _base(survey.data.signatures[row.signature].op)


def _fuses(signature: Signature) -> bool:
    return (name := _base(signature.op)) in _ARITHMETIC or name in _COPIES


def _chains(survey: Survey) -> dict[str, _Chain]:
    """The heaviest run in each layer's own forward. Rows are in the order of their first calls, and views are free."""
    data = survey.data
    moved = [signature.costs.get("bytes") or 0 for signature in data.signatures]
    by_layer = defaultdict(list)
    # In a trace with no modules, the rows of a whole model would look like one chain.
    nameless = (UNKNOWN,) if data.context.source in ("live", "estimate") else (UNKNOWN, OUTSIDE)
    for row in data.ops:
        if row.phase == FORWARD and moved[row.signature] and row.layer not in nameless:
            by_layer[row.layer].append(row)
    calls = {cell.layer: cell.values.get("calls") for cell in survey.cells[FORWARD]}

    def traffic(rows: list[OpRow]) -> float:
        return sum(row.count * moved[row.signature] for row in rows)

    def heaviest(rows: list[OpRow], calls: float) -> _Chain | None:
        runs = [list(run) for fuses, run in groupby(rows, lambda row: _fuses(data.signatures[row.signature])) if fuses]
        # What is done to attention's scores, or to logits, has a finding and a better cure of its own.
        softmaxes = (row for row in rows if "softmax" in survey.name(row))
        taken = {math.prod(filter(None, tensor["shape"])) for row in softmaxes for tensor in survey.inputs(row)[:1]}
        for run in sorted(runs, key=traffic, reverse=True):
            if chain := _chain(survey, run, calls, taken):
                chain.share, chain.is_all = traffic(run) / sum(map(traffic, runs)), len(run) == len(rows)
                return chain
        return None

    found: dict[str, _Chain] = {}
    # The copies of a block run the same ops, and the first one's rows stand for all.
    known: dict[Hashable, _Chain | None] = {}
    for layer, rows in by_layer.items():
        if len(rows) < 2:
            continue
        times = calls.get(layer) or data.context.micro_batches or 1
        if (key := (times, *[(row.signature, row.count, row.source) for row in rows])) not in known:
            known[key] = heaviest(rows, times)
        if (chain := known[key]) is not None:
            found[layer] = chain
    return found


def _chain(survey: Survey, run: list[OpRow], calls: float, taken: set[int]) -> _Chain | None:
    inputs = [max(survey.inputs(row), key=tensor_bytes, default=None) for row in run]
    if (largest := max(filter(None, inputs), key=tensor_bytes, default=None)) is None:
        return None
    size = tensor_bytes(largest)
    # A norm's statistics are small. Batches of other lengths in the same step are not.
    large = [row for row, tensor in zip(run, inputs, strict=True) if tensor and 8 * tensor_bytes(tensor) > size]
    heavy = [row for row in large if _name(survey, row) in _ARITHMETIC]
    passes = sum(row.count for row in heavy) / calls
    if passes < MIN_OPS or len({_name(survey, row) for row in heavy}) < 2:
        return None
    # A loss that takes its logits in chunks keeps a running maximum, and is the cure for them already.
    if math.prod(filter(None, largest["shape"])) in taken or {_name(survey, row) for row in run} >= _ONLINE_SOFTMAX:
        return None
    return _Chain(run, sum(row.count for row in run) / calls, size, sum(row.count for row in large) / calls)


def _times(survey: Survey, chains: dict[str, _Chain]) -> dict[str, float]:
    """Forward and backward. A layer's time in a usual step bounds it, so that one stall raises no alarm."""
    cells = defaultdict(list)
    for cell in (cell for phase in _PASS for cell in survey.cells[phase] if cell.layer in chains):
        cells[cell.layer].append(cell)
    in_ops: dict[str, float] = defaultdict(float)
    fuses = list(map(_fuses, survey.data.signatures))
    for row in survey.data.timings:
        if fuses[row.signature] and row.layer in chains and row.phase in _PASS:
            in_ops[row.layer] += survey.time_us(row)
    times = {}
    for layer, chain in chains.items():
        mean = sum(cell.values.get(survey.time_metric) or 0 for cell in cells[layer])
        usual = min(mean, statistics.median_low(survey.steps_us(cells[layer]) or [mean]))
        # A layer with children also spends its time on calling them.
        is_leaf = chain.is_all and not survey.tree.children[layer] and layer != OUTSIDE
        times[layer] = usual if is_leaf else min(usual, chain.share * in_ops[layer])
    return times


def _advice(survey: Survey, layers: list[str], chain: _Chain, what: str, kernel: str | None) -> tuple[str, Change]:
    """transformers' code is not the user's to edit, so there a setting comes first."""
    host, is_theirs = survey.host, (survey.source(chain.rows) or "").startswith("transformers/")
    if any(OUTSIDE in survey.tree.lineage(layer) for layer in layers):
        host = changes.Host()  # A trainer's settings reach only the model that it trains.
    if is_theirs and what == _GELU and (change := changes.fused_activation(host)):
        return change.after(_ONE_KERNEL), change
    if is_theirs and what in (_RMS_NORM, _ROTARY) and (change := changes.fused_loss(host)):
        return change.after("Use Liger's kernels"), change
    change = changes.compiled(host) if host.name == changes.TRAINER and not survey.data.context.compiled else Change()
    if kernel is None:
        return change.after("Let the compiler fuse them", "wrap that code in torch.compile"), change
    name = ", which transformers calls gelu" + "_pytorch_tanh" * ("tanh" in kernel)
    sentence = f"{_ONE_KERNEL}: torch.nn.functional.{kernel}{name * (is_theirs and what == _GELU)}."
    if is_theirs and change:
        return f"{sentence} {change.after('Or leave that code as it is, and let the compiler fuse them')}", change
    return sentence, Change()


def _formula(survey: Survey, chain: _Chain, names: frozenset[str]) -> tuple[str, str | None]:
    """What the ops spell, and torch's one kernel for it. Pasting the wrong one would change the model."""
    signatures = [survey.data.signatures[row.signature] for row in chain.rows]
    constants = [value for each in signatures for value in each.inputs.values() if isinstance(value, float)]
    order = [name for each in signatures if (name := _base(each.op)) in _ARITHMETIC]
    rest = names - {"add", "div", "mul", "pow"}

    def has(*wanted: float) -> bool:
        return any(math.isclose(value, each, rel_tol=1e-3) for value in constants for each in wanted)

    # Without a product of two tensors, it is the normal distribution's CDF.
    if any(_base(each.op) == "mul" and len(list(tensors(each.inputs))) == 2 for each in signatures):
        if rest == {"tanh"} and has(_GELU_CUBIC):
            return _GELU, "gelu(x, approximate='tanh')"
        if rest == {"erf"} and has(2**0.5, 2**-0.5):
            return _GELU, "gelu(x)"
        if order == ["softplus", "tanh", "mul"] and chain.passes == len(order):
            return "Mish", "mish"
    if rest & _STATISTICS and rest & _ROOTS and rest <= _STATISTICS | _ROOTS | {"sub"}:
        # torch's norms add the epsilon inside the root.
        is_torchs = any(pair in (("add", "sqrt"), ("add", "rsqrt")) for pair in pairwise(order))
        is_torchs &= all(_is_plain_statistic(each) for each in signatures if _base(each.op) in _STATISTICS)
        if is_torchs and "sub" in rest:
            return "a layer norm", "layer_norm"
        if is_torchs and rest & _STATISTICS == {"mean"}:
            return _RMS_NORM, "rms_norm" if survey.data.context.device == "cuda" else None  # Only CUDA has a kernel.
        return "a norm", None
    if rest in ({"neg"}, {"sub"}) and any(_base(each.op) in ("cat", "stack") for each in signatures):
        return _ROTARY, None
    return "a chain of elementwise work", None


def _is_plain_statistic(signature: Signature) -> bool:
    """Over the last dimension alone, and not corrected for the sample's size, as a variance is by default."""
    inputs = signature.inputs
    over_last = all(inputs.get("dim") in ([-1], [len(tensor["shape"]) - 1]) for tensor in tensors(inputs))
    return over_last and (_base(signature.op) == "mean" or inputs.get("correction") == 0)

"""The records of a report file.

A released field keeps its name, position and meaning. New fields go last and have a default; any other change
needs a new `FORMAT_VERSION` and a migration in `storage`.
"""

from typing import Any

from msgspec import Struct, field

from trainer_plugins.report.metrics import of_kind
from trainer_plugins.report.rank_format import Ranks
from trainer_plugins.report.shortage import Shortage

FORMAT_NAME = "trainer-plugins/layers"
FORMAT_VERSION = 1

MODEL = ""
OUTSIDE = "(outside)"
UNKNOWN = "(unknown)"
ROOTS = (MODEL, OUTSIDE, UNKNOWN)

DEVICE_WAIT = "(wait for device)"
"""The op of the time for which a step's device work outlasts the host's part of it."""

STARTING_UP = "starting up or allocating, as it does in a first step"
"""What a note says of a trace whose times are not those of a usual step."""

DATA = "data"
FORWARD = "forward"
BACKWARD = "backward"
RECOMPUTE = "recompute"
OPTIMIZER = "optimizer"
COMMUNICATION = "communication"
OTHER = "other"
PHASES = (DATA, FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER, COMMUNICATION, OTHER)

SCHEDULE, REQUEST, SLOWDOWN, MEMORY_GROWTH = TRIGGERS = ("schedule", "request", "slowdown", "memory_growth")

COUNTED_METRICS, HOST_METRICS, DEVICE_METRICS = of_kind("counted"), of_kind("host"), of_kind("device")
ALLOCATION_METRICS, COUNTER_METRICS = of_kind("allocation"), of_kind("counter")
METRICS = of_kind("counted", "both", "host", "device", "allocation")
STATE_METRICS, MEMORY_METRICS = of_kind("state"), of_kind("state", "peak")

# What a block of memory is. A block made during the step is named for the phase that made it.
HOLDER_KINDS = ("parameters", "gradients", "optimizer_state", "activations", "backward", "buffers", "other")

Number = int | float
Owner = tuple[str, str]
"""A layer and a phase."""


class Layer(Struct, array_like=True, frozen=True, gc=False):
    """A node of the layer tree. Parents come before their children; the three roots have none."""

    name: str
    parent: str | None
    type: str


class Cell(Struct, array_like=True, gc=False):
    """What one layer did itself in one phase, per step.

    `values` holds `calls` and the metrics. An absent one is 0, unless the report lists it as unmeasured; None is a
    custom cost that failed. `steps_us` is the leading time (device if measured, else host) in each timed step.
    """

    layer: str
    phase: str
    values: dict[str, Number | None] = field(default_factory=dict)
    steps_us: list[float] = field(default_factory=list)


class Signature(Struct, array_like=True):
    """An op with its arguments, and what one call costs. Rows share it by index."""

    op: str
    inputs: dict[str, Any]
    outputs: list[Any]
    costs: dict[str, Number | None]


class OpRow(Struct, array_like=True, gc=False):
    """Calls of one signature in the counted step. `source` indexes `sources`, or is -1."""

    layer: str
    phase: str
    signature: int
    count: Number
    source: int = -1
    rank: int = 0


class TimingRow(Struct, array_like=True, gc=False):
    """Calls of one signature in the timed steps, per step.

    `kernel_names` maps an index in the report's `kernel_names` to device time. `fused` lists the layers that share a
    compiled kernel; this row then holds one layer's share. `from_counted_step` says that the op was timed in the
    counted step, because timed steps that repeated it recorded only their layers.
    """

    layer: str
    phase: str
    signature: int
    count: Number
    host_us: float
    device_us: float | None = None
    sync_us: float | None = None
    kernels: Number | None = None
    kernel_names: dict[int, float] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)
    rank: int = 0
    from_counted_step: bool = False


class MemoryRow(Struct, array_like=True, gc=False):
    """What one layer holds itself. `at_peak` is keyed by `HOLDER_KINDS`. `frozen_bytes` is part of `param_bytes`.

    Of its parameters that ran with gradients on, `untrained_bytes` are in no optimizer, and `is_trained` says that
    some are in one. With `follows_trained`, its input needs a gradient for something that is trained. All three are
    set only in a step that has untrained parameters.
    """

    layer: str
    param_bytes: int = 0
    grad_bytes: int = 0
    optimizer_bytes: int = 0
    at_peak: dict[str, int] = field(default_factory=dict)
    frozen_bytes: int | None = None
    untrained_bytes: int = 0
    is_trained: bool = False
    follows_trained: bool = False


class CurvePoint(Struct, array_like=True, frozen=True):
    """Bytes in use at a position in the step, and who was running."""

    position: float
    bytes: int
    layer: str
    phase: str


class Stage(Struct, array_like=True, frozen=True, gc=False):
    """Allocations in a row by one layer in one phase.

    It has the bytes in use before the first, the most during them, and the size of the tensor that they ended in.
    """

    layer: str
    phase: str
    start_bytes: int
    high_bytes: int
    output_bytes: int = 0


class Level(Struct, array_like=True, frozen=True):
    """Bytes in use at one instant, by how they grow: not at all, with the batch size, and with its square."""

    layer: str
    phase: str
    fixed_bytes: int
    batch_bytes: int
    pair_bytes: int = 0


class Scaling(Struct, kw_only=True):
    """The levels that are the peak at some batch size, or else the `refusal` that says why there are none.

    `accumulating` has those of a step of several micro-batches. With `is_bound`, some memory that is taken to grow may
    not.
    """

    levels: list[Level] = field(default_factory=list)
    accumulating: list[Level] = field(default_factory=list)
    is_bound: bool = False
    refusal: str | None = None


class Memory(Struct, kw_only=True):
    """Memory of the training device over the fullest recorded step.

    `source` is "allocator" (positions are microseconds) or "storages" (positions count ops). `stages` follows the
    fullest forward and backward pass, then has the fullest other stage of each remaining phase. `outlived` is what
    each layer allocated in forward that was still alive when backward ended.
    """

    source: str = ""
    peak_bytes: int | None = None
    peak_owner: Owner | None = None
    peak_rank: int = 0
    capacity_bytes: int | None = None
    rows: list[MemoryRow] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    outlived: dict[str, int] = field(default_factory=dict)
    scaling: Scaling | None = None


class IdlePlace(Struct, array_like=True, frozen=True):
    """Where the host was while the device had nothing to do. A `layer` of None is the rest of the phase.

    `steady_us` is the least of `layer`'s own times, without its copies, in several steps. It is 0 for a single step.
    """

    layer: str | None
    phase: str
    idle_us: float
    has_copies: bool = False
    steady_us: float = 0.0


class DeviceTime(Struct, kw_only=True):
    """How the accelerator spent a step: `busy_us` and `idle_us` add up to `step_us`.

    Streams overlap, so `busy_us` can be less than the sum of `device_us`.
    """

    busy_us: float
    idle_us: float
    exposed_communication_us: float
    idle_places: list[IdlePlace] = field(default_factory=list)


class Padding(Struct, array_like=True, frozen=True):
    """Calls of a layer with a mask of `rows` by `length`, in the counted step.

    `share` of its positions are padding, and no row uses `beyond_longest` of them.
    """

    layer: str
    rows: int
    length: int
    calls: int
    share: float
    beyond_longest: float


class StepBatch(Struct, array_like=True):
    """What a step trained on. Samples and tokens are summed over its micro-batches; `shapes` are the largest one's."""

    step: int
    samples: Number | None
    tokens: Number | None
    shapes: dict[str, list[int]]


class Context(Struct, kw_only=True):
    """Where and how a capture was made.

    `step_times_us` has each timed step, and `outlined` says which of them recorded layers but not ops.
    `plain_step_us` is the median of the uncaptured steps just before, and `overhead` the timed steps' ratio to it.
    `cost_us` is all the time that the capture added to training. `zero_stage` is DeepSpeed's, where it is in use.
    `devices` lists the accelerators of a process that trains on several. `trigger` is one of `TRIGGERS`.
    `host` and `settings` are as in the record's header. An import and an older file have no host.

    Ops and FLOPs are from `counted_batch`, times from `timed_batches`, and memory from `memory_batch`. None is a batch
    that was not seen. `other_models` are the layers under `(outside)` that hold another model's parameters.
    `loss_lines` are those of `sources` that stand in a function named for a loss.
    """

    source: str = "live"
    created: float = 0.0
    device: str = "cpu"
    device_name: str = ""
    peak_flops: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    rank: int = 0
    micro_batches: int | None = None
    optimizers: list[str] = field(default_factory=list)
    tf32: bool | None = None
    compiled: bool = False
    complete: bool = True
    step_times_us: list[float] = field(default_factory=list)
    outlined: list[bool] = field(default_factory=list)
    plain_step_us: float | None = None
    overhead: float | None = None
    cost_us: float | None = None
    zero_stage: int | None = None
    devices: list[str] = field(default_factory=list)
    trigger: str | None = None
    host: str | None = None
    settings: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    counted_batch: StepBatch | None = None
    timed_batches: list[StepBatch | None] = field(default_factory=list)
    memory_batch: StepBatch | None = None
    other_models: list[str] = field(default_factory=list)
    loss_lines: list[str] = field(default_factory=list)
    padding: list[Padding] = field(default_factory=list)
    shortage: Shortage | None = None


class ReportData(Struct, kw_only=True):
    """One capture, as stored. `extra_metrics` names the custom costs and counters that cells hold."""

    format: str = FORMAT_NAME
    version: int = FORMAT_VERSION
    step: int = 0
    timed_steps: int = 0
    step_us: float | None = None
    world_size: int = 1
    missing_ranks: list[int] = field(default_factory=list)
    uncounted_ops: list[str] = field(default_factory=list)
    unmeasured: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    extra_metrics: list[str] = field(default_factory=list)
    context: Context = field(default_factory=Context)
    device_time: DeviceTime | None = None
    layers: list[Layer] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    signatures: list[Signature] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    kernel_names: list[str] = field(default_factory=list)
    ops: list[OpRow] = field(default_factory=list)
    timings: list[TimingRow] = field(default_factory=list)
    memory: Memory = field(default_factory=Memory)
    ranks: Ranks | None = None

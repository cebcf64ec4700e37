"""The records that a report of several ranks adds to the file."""

from msgspec import Struct, field


class RankStat(Struct, array_like=True, gc=False):
    """One column of one `layers()` row, over the ranks that hold the layer."""

    layer: str
    phase: str
    metric: str
    holders: int
    min: float
    mean: float
    max: float
    max_rank: int


class RankSummary(Struct, array_like=True):
    """One rank's step. Work is time outside `communication`, on the device where there is one.

    `block_work_us` and `block_wait_us` follow `Ranks.blocks`, with None for a block that the rank does not hold.
    """

    rank: int
    step_us: float | None
    work_us: float | None
    wait_us: float | None
    peak_bytes: int | None
    block_work_us: list[float | None] = field(default_factory=list)
    block_wait_us: list[float | None] = field(default_factory=list)


class CollectiveStat(Struct, array_like=True):
    """One kind of collective in one layer, per step. All but the last two are means over the ranks."""

    layer: str
    collective: str
    calls: float | None
    bytes: float | None
    wait_us: float | None
    max_wait_us: float | None
    max_rank: int | None


class Ranks(Struct, kw_only=True):
    """How the ranks differ.

    `blocks` are layer names that split the step without overlap: a layer counts in the nearest block at or above it,
    so the block of the model itself holds only what no other does.

    `stats` leaves out what `layers()` already says, a value that is the same on every rank; `rank_rows` fills it in.
    `holders` has, for each layer that some ranks lack, how many hold it and the first that does.
    """

    stats: list[RankStat] = field(default_factory=list)
    blocks: list[str] = field(default_factory=list)
    summaries: list[RankSummary] = field(default_factory=list)
    holders: dict[str, tuple[int, int]] = field(default_factory=dict)
    collectives: list[CollectiveStat] = field(default_factory=list)

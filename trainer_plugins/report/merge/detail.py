"""Op and timing rows across ranks: each layer and phase keeps the rows of one rank.

Ranks number their signatures, source lines and kernels differently, so rows in transit refer to them by a hash of
their content.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, Generic, TypeVar

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from trainer_plugins.report.format import OpRow, Owner, ReportData, Signature, TimingRow

AnyRow = TypeVar("AnyRow", OpRow, TimingRow)


class Choice(Struct, Generic[AnyRow], array_like=True):
    """One rank's rows for a layer and phase. The highest `weight` wins, and then the lowest rank."""

    weight: float
    rows: list[AnyRow]

    @property
    def order(self) -> tuple[float, int]:
        return -self.weight, self.rows[0].rank


class Detail(Struct, array_like=True):
    """`ops` and `timings` are the first rank's that has any, and `slowest` is the slowest rank's timings."""

    ops: dict[Owner, Choice[OpRow]] = field(default_factory=dict)
    timings: dict[Owner, Choice[TimingRow]] = field(default_factory=dict)
    slowest: dict[Owner, Choice[TimingRow]] = field(default_factory=dict)
    contents: dict[int, bytes] = field(default_factory=dict)


def _by_owner(rows: Iterable[AnyRow]) -> dict[Owner, Choice[AnyRow]]:
    groups: dict[Owner, list[AnyRow]] = defaultdict(list)
    for row in rows:
        groups[row.layer, row.phase].append(row)
    return {owner: Choice(0.0, group) for owner, group in groups.items()}


def detail_of(data: ReportData, times: Mapping[Owner, float]) -> Detail:
    contents: dict[int, bytes] = {}

    def hashes(items: Sequence[Any]) -> list[int]:
        encoded = [msgpack.encode(item) for item in items]
        keys = [int.from_bytes(blake2b(content, digest_size=7).digest(), "big") for content in encoded]
        contents.update(zip(keys, encoded, strict=True))
        return keys

    rank = data.context.rank
    signatures, sources, kernels = hashes(data.signatures), hashes(data.sources), hashes(data.kernel_names)
    ops = _by_owner(
        replace(
            row, signature=signatures[row.signature], source=-1 if row.source < 0 else sources[row.source], rank=rank
        )
        for row in data.ops
    )
    timings = _by_owner(
        replace(
            row,
            signature=signatures[row.signature],
            kernel_names={kernels[index]: time for index, time in row.kernel_names.items()},
            rank=rank,
        )
        for row in data.timings
    )
    slowest = {owner: Choice(times.get(owner, 0.0), choice.rows) for owner, choice in timings.items()}
    return Detail(ops, timings, slowest, contents)


def _best(left: Mapping[Owner, Choice[AnyRow]], right: Mapping[Owner, Choice[AnyRow]]) -> dict[Owner, Choice[AnyRow]]:
    best = dict(left)
    for owner, choice in right.items():
        if owner not in best or choice.order < best[owner].order:
            best[owner] = choice
    return best


def chosen(left: Detail, right: Detail) -> Detail:
    return Detail(
        _best(left.ops, right.ops),
        _best(left.timings, right.timings),
        _best(left.slowest, right.slowest),
        left.contents | right.contents,
    )


def _references(detail: Detail) -> Iterator[int]:
    for calls in detail.ops.values():
        for call in calls.rows:
            yield from (call.signature, call.source)
    for timings in (*detail.timings.values(), *detail.slowest.values()):
        for timing in timings.rows:
            yield from (timing.signature, *timing.kernel_names)


def pruned(detail: Detail) -> Detail:
    """Without the contents that only discarded rows used. With shapes that differ by rank those would pile up."""
    used = set(_references(detail))
    return replace(detail, contents={key: content for key, content in detail.contents.items() if key in used})


def restore(data: ReportData, detail: Detail, owners: Iterable[Owner], lagging: Collection[Owner]) -> None:
    """Give `data` its rows, in the order of `owners`. Where one rank is `lagging`, the timings are that rank's."""
    signatures: dict[int, int] = {}
    sources: dict[int, int] = {}
    kernels: dict[int, int] = {}

    def index(known: dict[int, int], key: int) -> int:
        return known.setdefault(key, len(known))

    for owner in owners:
        if calls := detail.ops.get(owner):
            for call in calls.rows:
                source = -1 if call.source < 0 else index(sources, call.source)
                data.ops.append(replace(call, signature=index(signatures, call.signature), source=source))
        if data.timed_steps and (timings := (detail.slowest if owner in lagging else detail.timings).get(owner)):
            for timing in timings.rows:
                names = {index(kernels, key): time for key, time in timing.kernel_names.items()}
                data.timings.append(replace(timing, signature=index(signatures, timing.signature), kernel_names=names))
    data.signatures = [msgpack.decode(detail.contents[key], type=Signature) for key in signatures]
    data.sources = [msgpack.decode(detail.contents[key], type=str) for key in sources]
    data.kernel_names = [msgpack.decode(detail.contents[key], type=str) for key in kernels]

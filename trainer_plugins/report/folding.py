"""Repeated blocks: which sibling layers are copies of each other, and what to call them together."""

import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_RANGES = re.compile(r"([0-9]{1,9}(?:[-,][0-9]{1,9})*)")


def pattern(name: str) -> str:
    """A name with its numbers blanked. Copies of a block share it."""
    return _NUMBER.sub("#", name)


def number_ranges(numbers: Iterable[int]) -> str:
    """`0-2,5,7-8`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def fold_names(names: Sequence[str]) -> str:
    """One name for several: `layers.0.mlp` to `layers.31.mlp` give `layers.0-31.mlp`.

    Names that differ in more than their numbers are joined by commas.
    """
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for name in dict.fromkeys(names):
        parts = _NUMBER.split(name)
        groups.setdefault(tuple(parts[::2]), []).append(parts)
    return ", ".join(
        "".join(
            number_ranges(map(int, column)) if index % 2 else column[0]
            for index, column in enumerate(zip(*group, strict=True))
        )
        for group in groups.values()
    )


def unfolds_to(folded: str, name: str) -> bool:
    """Whether `name` is one of those that `folded` stands for."""
    ranges, numbers = _RANGES.split(folded), _NUMBER.split(name)
    return ranges[::2] == numbers[::2] and all(
        any(int(run.partition("-")[0]) <= int(number) <= int(run.rpartition("-")[2]) for run in runs.split(","))
        for runs, number in zip(ranges[1::2], numbers[1::2], strict=True)
    )

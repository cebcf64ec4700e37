"""The runs and captures that the page offers."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct


class Entry(Struct, omit_defaults=True):
    """One capture. `baselines` has the ids that it can be compared with, where that is not all."""

    id: str
    run: str
    step: int
    created: float
    baselines: list[str] | None = None


def capture_id(run: str, key: str) -> str:
    """A name that tells nothing of the path, and that a link can keep when the log folder moves."""
    return hashlib.sha256(f"{run}\0{key}".encode(errors="replace")).hexdigest()[:12]


def newest(entries: Iterable[Entry]) -> Entry | None:
    return max(entries, key=lambda entry: (entry.created, entry.step), default=None)


def by_run(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Runs by name, each with its captures by step."""
    runs: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (entry.run, entry.step, entry.created)):
        runs.setdefault(entry.run, []).append(entry)
    return runs


def listing(entries: Sequence[Entry], problems: Sequence[str] = ()) -> dict[str, Any]:
    last = newest(entries)
    return {
        "runs": [{"name": name, "captures": run, "newest": newest(run)} for name, run in by_run(entries).items()],
        "newest": last and last.run,
        "problems": problems,
    }

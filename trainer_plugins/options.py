"""The options of a profiler. They are the same in Python, in YAML and on the command line."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checked options. Build them with `parse_options`."""

    steps: tuple[int, ...] = (5,)
    every: int | None = 1000
    window: int = 3
    log_dir: str | None = None
    timeout: float = 60.0
    inside_compiled: bool = False
    costs: tuple[str, ...] = ()
    count: bool = True
    strict: bool = False
    scalar_depth: int | None = None
    memory_limit: int = 10**9
    keep_ranks: bool = False
    export_trace: bool = False
    counters: bool = False
    peak_flops: float | None = None


def parse_options(**given: Any) -> Options:
    """Check options as people type them."""
    given = {name: value for name, value in given.items() if value is not None}
    if "steps" in given or "every" in given:
        given = {"every": None, **given, "steps": tuple(given.get("steps", ()))}
    if "log_dir" in given:
        given["log_dir"] = str(given["log_dir"])
    return Options(**given)

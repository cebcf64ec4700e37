"""Trains under both trainers with a fault at each stage of a capture, and writes what happened as JSON.

This is a program of its own because a profiler that is left running shows only in the exit status.
"""

import errno
import itertools
import json
import logging.handlers
import pkgutil
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tests.callbacks.runs import BOTH, name_of, same_bits
from tests.leftovers import installed
from trainer_plugins import load_reports

# Each stage names a function, and the call from which it fails. A later call leaves more to be undone.
STAGES = {
    "start": ("trainer_plugins.profiler:LayerProfiler.watch", 1),
    "naming the layers": ("trainer_plugins.capture.owners.names:LayerNames.__init__", 0),
    "install": ("trainer_plugins.capture.patches:Patches.wrap", 5),
    "entering the mode": ("trainer_plugins.capture.counting.counted:CountedStep.start", 0),
    "before an op": ("trainer_plugins.capture.counting.counted:keys_of", 0),
    "after an op": ("trainer_plugins.capture.counting.calls:Call.with_outputs", 10),
    "entry hook": ("trainer_plugins.capture.owners.tracker:Tracker.enter_module", 2),
    "exit hook": ("trainer_plugins.capture.owners.tracker:Tracker.exit", 3),
    "backward hook": ("trainer_plugins.capture.capture:Capture.backward_begins", 0),
    "optimizer hook": ("trainer_plugins.capture.capture:Capture.optimizer_steps", 1),
    "starting the profiler": ("trainer_plugins.capture.native:start_profiler", 0),
    "a marker": ("trainer_plugins.capture.native:open_marker", 6),
    "stopping the profiler": ("trainer_plugins.capture.timing.recording:Recording.drain", 0),
    "reading the profiler": ("trainer_plugins.capture.timing.recording:Recording.read", 0),
    "attribution": ("trainer_plugins.attribution.sweep:Attribution.feed", 0),
    "pricing": ("trainer_plugins.report.pricing:price", 0),
    "building": ("trainer_plugins.attribution.assemble:Draft.finish", 0),
    "writing": ("trainer_plugins.report.storage:write_file", 0),
    "scalars": ("trainer_plugins.views.scalars:scalars", 0),
}
DISKS = ("unwritable disk", "full disk")


class FullDisk(LocalFileSystem):
    protocol = "full"

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("full://")

    def _open(self, path, *arguments, **settings):
        raise OSError(errno.ENOSPC, "No space left on device")


def failing(stage: str):
    place, first_failure = STAGES[stage]
    owner, _, name = place.replace(":", ".").rpartition(".")
    real, calls = pkgutil.resolve_name(place), itertools.count()

    def function(*arguments, **settings):
        if next(calls) >= first_failure:
            raise RuntimeError("planted fault")
        return real(*arguments, **settings)

    return mock.patch.object(pkgutil.resolve_name(owner), name, function)


def train(host, root: Path, **options):
    callbacks = [host.callback(steps=[1, 4], window=1, **options)] if options else []
    return host.train(root, callbacks, steps=7, accumulate=2)


def main(folder: Path) -> None:
    fsspec.register_implementation("full", FullDisk)
    warnings = logging.handlers.BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("trainer_plugins").addHandler(warnings)
    (folder / "file").touch()
    log_dirs = dict(zip(DISKS, (f"{folder}/file/run", f"full://{folder}/full"), strict=True))

    outcomes = {}
    for host in BOTH:
        plain = train(host, folder / "plain")
        for stage in (*STAGES, *DISKS):
            root = folder / name_of(host) / stage
            with failing(stage) if stage in STAGES else nullcontext():
                weights = train(host, root, log_dir=log_dirs.get(stage))
            outcomes[f"{name_of(host)}, {stage}"] = {
                "same_bits": same_bits(plain, weights),
                "warnings": [record.getMessage() for record in warnings.buffer],
                "installed": installed(),
            }
            warnings.flush()
        train(host, folder / "after" / name_of(host), strict=True)
    outcomes["after"] = [(report.step, report.timed_steps) for report in load_reports(folder / "after")]
    (folder / "outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

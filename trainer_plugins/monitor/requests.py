"""Hears `trainer-plugins capture RUN`, which leaves a file beside the record. Taking the file away is the answer."""

import os
from contextlib import suppress

from trainer_plugins.monitor.batches import ShapeItems
from trainer_plugins.monitor.monitor import Monitor
from trainer_plugins.report import record_files, storage
from trainer_plugins.report.format import REQUEST
from trainer_plugins.report.record import Step, Triggered

# An object store charges for each question.
_REMOTE_TICKS = 3


class Requests:
    """A part of the monitor, on the rank that writes the record."""

    def __init__(self, monitor: Monitor, log_dir: str) -> None:
        self._monitor, self._log_dir = monitor, log_dir
        self._ticks = 0

    @classmethod
    def join(cls, monitor: Monitor) -> "Requests | None":
        return None if monitor.journal.log_dir is None else cls(monitor, monitor.journal.log_dir)

    def tick(self) -> None:
        self._ticks += 1
        if "://" in self._log_dir and self._ticks % _REMOTE_TICKS:
            return
        monitor, asked = self._monitor, False
        # A store that fails may answer next time, and writing the record already warns of it.
        with suppress(Exception):
            url = record_files.start_of(self._log_dir, monitor.header).request_url
            # This is asked once a second, and fsspec takes ten times as long to say no.
            if "://" not in url and not os.access(os.path.expanduser(url), os.F_OK):
                return
            fs, path = storage.resolve(url)
            fs.invalidate_cache(path)
            if fs.exists(path):
                fs.rm_file(path)
                asked = True
        if asked:
            monitor.propose(Triggered(trigger=REQUEST, step=monitor.clock.step))

    def row(self, row: Step, shapes: ShapeItems) -> None:
        pass

    def close(self) -> None:
        pass

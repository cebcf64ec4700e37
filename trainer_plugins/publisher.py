"""Takes a finished capture from this rank to the report file, the log and the scalars."""

import atexit
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from trainer_plugins.distributed.reducer import Reducer, open_reducer
from trainer_plugins.logs import logger
from trainer_plugins.options import Options
from trainer_plugins.report import storage, units
from trainer_plugins.report.format import ReportData
from trainer_plugins.report.report import Report
from trainer_plugins.views import scalars

LogScalars = Callable[[int, dict[str, float]], bool]
"""Hands a step's scalars to a trainer's loggers, and says whether a TensorBoard logger was among them."""

# Storage that answers within this time is waited for, so that the log line follows its capture at once.
_PATIENCE_S = 1.0


class Publisher:
    """Storage is touched only on background threads, and loggers only on the training thread, in `poll`."""

    def __init__(
        self, options: Options, log_scalars: LogScalars | None, fail: Callable[[str, Exception], None]
    ) -> None:
        self.options = options
        self.last_report: Report | None = None
        self.announce = True
        self.ready: deque[Callable[[], None]] = deque()
        self._log_scalars = log_scalars
        self._fail = fail
        self._reducer: Reducer | None = None
        self._writers: list[threading.Thread] = []

    def publish(self, step: int, data: ReportData | None, *, trace: bytes | None = None, rescue: bool = False) -> None:
        """`data` is None if this rank's capture failed. `rescue` also saves this rank's own report, as it may die."""
        atexit.unregister(self.close)
        atexit.register(self.close)
        log_dir = self.options.log_dir
        self._reducer = self._reducer or open_reducer(self.options.timeout, logger.warning)
        if data is not None:
            self.last_report = Report(data)
            if log_dir is not None and trace is not None:
                name = f"{storage.FOLDER}/traces/step-{step}.rank-{data.context.rank}.trace.json.gz"
                self._write("save the trace", partial(storage.write_file, storage.join_url(log_dir, name), trace))
        if self._reducer is not None:
            if data is not None and log_dir is not None and (self.options.keep_ranks or rescue):
                folder = f"{storage.FOLDER}/ranks/{data.context.rank}"
                self._write("save this rank's report", partial(storage.write_report, data, log_dir, folder))
            self._reducer.submit(step, data, lambda merged: self._deliver(Report(merged)))
        elif self.last_report is not None and data is not None:
            self._deliver(self.last_report)
            self._wait(_PATIENCE_S)
            self.poll()

    def _deliver(self, report: Report) -> None:
        self.last_report = report

        def save() -> None:
            try:
                if self.options.log_dir is not None:
                    report.save(self.options.log_dir)
            finally:
                self.ready.append(partial(self._show, report))

        if self.options.log_dir is None:
            save()
        else:
            self._write(f"write the report under {self.options.log_dir}", save)

    def _write(self, what: str, action: Callable[[], object]) -> None:
        def run() -> None:
            try:
                action()
            except Exception as error:
                self.ready.append(partial(self._fail, what, error))

        writer = threading.Thread(target=run, name="trainer-plugins-writer", daemon=True)
        writer.start()
        self._writers.append(writer)

    def _wait(self, seconds: float) -> bool:
        for writer in list(self._writers):
            writer.join(seconds)
            if writer.is_alive():
                return False
            self._writers.remove(writer)
        return True

    def _show(self, report: Report) -> None:
        log_dir, cost_us = self.options.log_dir, report.context.cost_us
        if self.announce and (report.path or log_dir is None):
            plain = report.context.plain_step_us or report.step_us
            steps = f", or {cost_us / plain:.1f} steps" if cost_us and plain else ""
            where = report.path or "last_report (set log_dir to save it)"
            logger.info(f"Step {report.step} is in {where}. The capture cost {units.duration(cost_us)}{steps}.")
        if log_dir is None and self._log_scalars is None:
            return
        try:
            values = scalars.scalars(report, self.options.scalar_depth)
            taken = self._log_scalars is not None and self._log_scalars(report.step, values)
        except Exception as error:
            self._fail("log the scalars", error)
            return
        if not taken and log_dir is not None and report.path:
            run = storage.join_url(log_dir, "layers")
            self._write("log the scalars", partial(scalars.write_run, run, report.step, values))

    def poll(self) -> None:
        while self.ready:
            self.ready.popleft()()

    def close(self) -> None:
        atexit.unregister(self.close)
        reducer, self._reducer = self._reducer, None
        if reducer is not None:
            reducer.close()
        while self._writers or self.ready:
            if not self._wait(self.options.timeout):
                self._writers = []
                logger.warning(
                    f"{self.options.log_dir} did not answer in {self.options.timeout:g} s; a file may be lost."
                )
            self.poll()

"""The package's logger. It prints by itself only in a program that has not set up logging."""

import logging
import sys


def _progress_bar_is_open() -> bool:
    """`tqdm.write` would be tidier, but takes a lock that a forked worker could inherit from our thread."""
    return bool(getattr(getattr(sys.modules.get("tqdm"), "tqdm", None), "_instances", None))


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(logger.handlers) > 1:
            return
        start = "\n" if _progress_bar_is_open() else ""
        try:
            print(f"{start}trainer-plugins: {record.getMessage()}", file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


logger = logging.getLogger("trainer_plugins")
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)

import os
import signal

import pytest


@pytest.fixture(autouse=True)
def _undo_what_trainers_leave(monkeypatch):
    monkeypatch.delenv("PROFILE_LAYERS", raising=False)
    environment, on_interrupt = dict(os.environ), signal.getsignal(signal.SIGINT)
    yield
    # Lightning ignores SIGINT for good after a Ctrl-C, and both trainers keep settings in the environment.
    signal.signal(signal.SIGINT, on_interrupt)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]

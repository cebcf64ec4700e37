"""The alarm with and without the kernel's timer, on real threads."""

import _thread
import os
import sys
import threading
import time
from contextlib import closing

import pytest

from trainer_plugins.monitor.alarm import Alarm

HOUR_NS = 3600 * 10**9


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def kernel_alarm():
    (made := Alarm()).use_kernel_timer()
    return made


@pytest.fixture(params=[Alarm, kernel_alarm])
def alarm(request):
    with closing(request.param()) as made:
        yield made


def waiting(alarm):
    (thread := threading.Thread(target=alarm.wait, daemon=True)).start()
    return thread


def test_it_rings_no_sooner_than_it_was_set_for(alarm):
    began = time.monotonic_ns()
    alarm.set(20_000_000)
    alarm.wait()
    assert time.monotonic_ns() - began >= 20_000_000


def test_a_later_time_replaces_an_earlier_one_and_a_sooner_one_wakes_the_sleeper(alarm):
    alarm.set(1)
    alarm.set(HOUR_NS)
    thread = waiting(alarm)
    thread.join(0.05)
    assert thread.is_alive()
    alarm.set(0)
    thread.join(60)
    assert not thread.is_alive()


@needs_linux
def test_a_closed_alarm_does_not_set_the_one_that_gets_its_descriptor():
    (old := kernel_alarm()).close()
    with closing(kernel_alarm()) as new:
        new.set(0)
        old.set(HOUR_NS)
        (thread := waiting(new)).join(60)
        assert not thread.is_alive()


@needs_linux
def test_a_file_that_gets_the_timers_descriptor_is_neither_read_nor_closed(tmp_path):
    alarm, path = kernel_alarm(), tmp_path / "data"
    path.write_bytes(bytes(100))
    with open(path, "rb", buffering=0) as file, open(os.dup2(file.fileno(), alarm._timer), "rb", buffering=0) as same:
        alarm.set(0)
        alarm.wait()
        alarm.close()
        assert len(same.read()) == 100


def test_where_a_library_has_replaced_threads_it_waits_in_a_queue_which_that_library_replaces_too(monkeypatch):
    monkeypatch.setattr(_thread, "start_new_thread", lambda *_: None)
    monkeypatch.setattr(os, "read", lambda *_: pytest.fail("This would block every greenlet."))
    with closing(kernel_alarm()) as alarm:
        alarm.set(1000)
        alarm.wait()

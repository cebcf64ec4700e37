"""Both kinds of alarm, on real threads."""

import sys
import threading
import time
from contextlib import closing

import pytest

from trainer_plugins.monitor.alarm import Alarm, KernelAlarm

HOUR_NS = 3600 * 10**9


@pytest.fixture(params=[Alarm, KernelAlarm])
def alarm(request):
    if request.param is KernelAlarm and sys.platform != "linux":
        pytest.skip("needs Linux")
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


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_closed_alarm_does_not_set_the_one_that_gets_its_descriptor():
    (old := KernelAlarm()).close()
    with closing(KernelAlarm()) as new:
        new.set(0)
        old.set(HOUR_NS)
        (thread := waiting(new)).join(60)
        assert not thread.is_alive()

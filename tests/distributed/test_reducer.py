"""The reducer's threads, with two ranks in one process and a TCP store on the loopback interface."""

import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from tests.report.merge.made_up import timed
from trainer_plugins.distributed import courier as couriers
from trainer_plugins.distributed.courier import Courier
from trainer_plugins.distributed.reducer import Reducer, open_reducer

SERVER = """
import sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True)
print(store.port, flush=True)
sys.stdin.read()
"""


def capture(rank, time=1):
    return timed(rank, {("a", "forward"): time})


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name in ("layers-ranks", "layers-store")]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def store():
    yield dist.TCPStore("127.0.0.1", 0, is_master=True)
    wait_until(lambda: not our_threads())


def pair(store, timeout, warn):
    return [Reducer(Courier(store, rank, 2), timeout, warn) for rank in range(2)]


def test_there_is_no_reducer_without_a_process_group():
    assert open_reducer(60, pytest.fail) is None


def test_submit_returns_before_the_other_rank_has_reported(store):
    reports, warnings = [], []
    first, second = pair(store, 60, warnings.append)
    first.submit(5, capture(0, 10), reports.append)
    assert reports == []
    second.submit(5, capture(1, 30), warnings.append)
    for reducer in (first, second):
        reducer.close()
    assert ([report.step_us for report in reports], warnings, store.num_keys()) == ([20], [], 0)


def test_reports_arrive_in_the_order_of_their_captures(store):
    reports = []
    first, second = pair(store, 3, pytest.fail)
    second.submit(9, capture(1), reports.append)
    for step in (5, 9):
        first.submit(step, capture(0), reports.append)
    for reducer in (first, second):
        reducer.close()
    assert [report.missing_ranks for report in reports] == [[1], []]


def test_two_open_profilers_that_capture_one_step_do_not_mix(store):
    reports, warnings, reducers = [], [], []
    for rank in (1, 0):
        courier = Courier(store, rank, 2)
        for time_us in (10, 1000):
            reducers.append(Reducer(courier, 60, warnings.append))
            reducers[-1].submit(0, capture(rank, time_us), reports.append)
    for reducer in reducers:
        reducer.close()
    assert ([(report.step_us, report.missing_ranks) for report in reports], warnings) == ([(10, []), (1000, [])], [])


def test_a_capture_that_nobody_collects_gets_a_warning_and_is_deleted(store):
    warnings = []
    alone = Reducer(Courier(store, 1, 2), 0.2, warnings.append)
    alone.submit(5, capture(1), warnings.append)
    alone.close()
    assert [warning.partition(":")[0] for warning in warnings] == ["Rank 1's capture of step 5 is in no report"]
    assert store.num_keys() == 0


def test_a_hurried_close_delivers_what_it_has(store):
    reports = []
    alone = Reducer(Courier(store, 0, 2), 3600, pytest.fail)
    alone.submit(5, capture(0), reports.append)
    alone.close(within=0.1)
    assert [report.missing_ranks for report in reports] == [[1]]


def test_captures_do_not_pile_up_behind_a_silent_rank(store, monkeypatch):
    monkeypatch.setattr(couriers, "MAX_PENDING", 2)
    reports = []
    alone = Reducer(Courier(store, 0, 2), 3600, pytest.fail)
    for step in range(5):
        alone.submit(step, capture(0), reports.append)
    wait_until(lambda: len(reports) == 3)
    alone.close(within=0)
    assert len(reports) == 5


def test_nothing_is_delivered_when_every_rank_failed(store):
    calls = []
    ranks = pair(store, 60, calls.append)
    for reducer in ranks:
        reducer.submit(5, None, calls.append)
    for reducer in ranks:
        reducer.close()
    assert calls == []


def test_a_store_that_freezes_thaws_and_dies_costs_a_warning_each_time():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            store = dist.TCPStore("127.0.0.1", int(server.stdout.readline()), timeout=timedelta(seconds=30))
            reports, warnings = [], []
            ranks = pair(store, 3, warnings.append)

            def capture_on_both(step):
                for reducer in ranks:
                    reducer.submit(step, capture(reducer.rank), reports.append)
                wait_until(lambda: len(reports) == step)
                return reports[-1]

            assert capture_on_both(1).missing_ranks == []
            wait_until(lambda: store.num_keys() == 0)

            psutil.Process(server.pid).suspend()
            assert capture_on_both(2).notes[0].startswith("The job's store did not answer within 3 s")
            assert capture_on_both(3).missing_ranks == [1]
            wait_until(lambda: len(warnings) == 2)

            psutil.Process(server.pid).resume()
            store.num_keys()
            time.sleep(0.5)
            assert capture_on_both(4).missing_ranks == []
            wait_until(lambda: store.num_keys() == 0)
            assert len(warnings) == 2
        finally:
            server.kill()
    assert capture_on_both(5).missing_ranks == capture_on_both(6).missing_ranks == [1]
    for reducer in ranks:
        reducer.close()
    assert [warning.startswith("The job's store failed") for warning in warnings] == [False, False, True, True]
    wait_until(lambda: not our_threads())

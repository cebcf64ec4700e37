"""The protocol, for whole jobs in one thread: a real store, and a clock that the test moves."""

import pytest
import torch.distributed as dist

from tests.report.merge.made_up import timed
from trainer_plugins.distributed import mailbox, tree
from trainer_plugins.distributed.connection import Connection
from trainer_plugins.distributed.exchange import Exchange, Seat
from trainer_plugins.distributed.mailbox import Mailbox
from trainer_plugins.report.merge import finish

TIMEOUT = 60


@pytest.fixture
def store():
    return dist.HashStore()


@pytest.fixture
def job(store):
    connection = Connection(store)
    connection.start()
    yield lambda world_size, attempt="0": Job(connection, world_size, attempt)
    connection.stop()


class Job:
    def __init__(self, connection, world_size, attempt):
        self.seats = [Seat(Mailbox(connection, rank, attempt), world_size) for rank in range(world_size)]
        self.now, self.running = 0, []

    def submit(self, ranks, *, step=5, serial=0, time=1, failed=()):
        started = [
            Exchange(self.seats[rank], step, serial, data, self.now, TIMEOUT)
            for rank in ranks
            for data in [None if rank in failed else timed(rank, {("a", "forward"): time})]
        ]
        self.running += started
        return started[0]

    def run(self, seconds):
        """Let time pass, in strides of at most 10 s, with enough rounds in each for letters to climb the tree."""
        end = self.now + seconds
        while True:
            for _ in range(4):
                for exchange in reversed(self.running):
                    exchange.advance(self.now)
                self.running = [exchange for exchange in self.running if not exchange.is_done]
            if self.now == end:
                return
            self.now = min(end, self.now + 10)

    def report(self, root):
        assert root.is_collected
        return finish(root.summary, len(self.seats))


@pytest.mark.parametrize("world_size", [2, 17, 18, 273, 274, 1024])
def test_every_rank_but_the_first_has_one_parent(world_size):
    below = [child for rank in range(world_size) for child in tree.children(rank, world_size)]
    assert below == list(range(1, world_size))
    assert tree.height(0, world_size) == tree.depth(world_size - 1)


def test_a_job_of_several_levels_reports_at_once_and_leaves_no_keys(job, store):
    ranks = job(40)
    root = ranks.submit(range(40))
    ranks.run(0)
    assert ranks.report(root).missing_ranks == []
    assert (ranks.running, store.num_keys()) == ([], 0)


def test_a_silent_rank_is_missing_after_the_timeout_and_not_before(job):
    ranks = job(3)
    root = ranks.submit([0, 2])
    ranks.run(TIMEOUT - 1)
    assert not root.is_collected
    ranks.run(1)
    assert ranks.report(root).missing_ranks == [1]


def test_a_failed_capture_is_missing_at_once_and_still_passes_on_the_ranks_below(job):
    ranks = job(20)
    root = ranks.submit(range(20), failed=[0, 1])
    ranks.run(0)
    assert ranks.report(root).missing_ranks == [0, 1]


def test_children_of_silent_ranks_are_adopted_through_every_level(job, store):
    dead = [1, 17, 40, 274]  # 274 is below 17, which is below 1.
    ranks = job(276)
    root = ranks.submit([rank for rank in range(276) if rank not in dead])
    ranks.run(TIMEOUT)
    assert ranks.report(root).missing_ranks == dead
    assert (ranks.running, store.num_keys()) == ([], 0)


def test_a_rank_that_starts_late_and_then_waits_for_a_dead_child_keeps_its_subtree(job):
    ranks = job(20)
    root = ranks.submit([0, *range(2, 19)])
    ranks.run(TIMEOUT - 1)
    ranks.submit([1])
    ranks.run(TIMEOUT)
    assert ranks.report(root).missing_ranks == [19]


def test_a_late_rank_withdraws_its_letter_and_the_next_capture_is_whole(job, store):
    ranks = job(2)
    first = ranks.submit([0])
    ranks.run(TIMEOUT + 1)
    late = ranks.submit([1])
    second = ranks.submit([0, 1], step=9)
    ranks.run(0)
    assert (ranks.report(first).missing_ranks, ranks.report(second).missing_ranks) == ([1], [])
    late.wind_up(float("inf"))
    ranks.run(TIMEOUT)
    assert (late.went_unread, ranks.running, store.num_keys()) == (True, [], 0)


def test_a_late_letter_does_not_enter_the_next_profilers_capture_of_the_same_step(job):
    ranks = job(2)
    ranks.submit([0], serial=0)
    ranks.run(TIMEOUT)
    second = ranks.submit([0], serial=1, time=2)
    ranks.submit([1], serial=0, time=1000)
    ranks.run(10)
    ranks.submit([1], serial=1, time=4)
    ranks.run(0)
    assert ranks.report(second).step_us == 3


def test_a_rank_that_never_made_the_first_profiler_joins_the_later_ones(job):
    ranks = job(2)
    ranks.submit([0], serial=0)
    ranks.run(TIMEOUT)
    for serial, wait in ((1, TIMEOUT), (2, 0)):
        root = ranks.submit([0], serial=serial)
        ranks.submit([1], serial=serial - 1)
        ranks.run(wait)
        assert ranks.report(root).missing_ranks == []


def test_a_restart_ignores_and_deletes_the_letters_of_the_attempt_before(job, store):
    crashed = job(2, attempt="0")
    crashed.submit([1], time=1000)
    crashed.run(0)
    restarted = job(2, attempt="1")
    root = restarted.submit([0])
    restarted.run(0)
    assert not root.is_collected
    restarted.seats[1].mailbox.sweep()
    assert store.num_keys() == 0


def test_a_payload_larger_than_a_chunk_arrives_whole(job, store, monkeypatch):
    monkeypatch.setattr(mailbox, "CHUNK_BYTES", 100)
    ranks = job(2)
    ranks.submit([1])
    ranks.run(0)
    assert store.num_keys() > 5
    root = ranks.submit([0])
    ranks.run(0)
    assert (ranks.report(root).missing_ranks, store.num_keys()) == ([], 0)


def test_a_letter_that_cannot_be_read_costs_only_its_rank(job):
    ranks = job(3)
    ranks.seats[1].mailbox.post("step-5", 0, b"from another version")
    root = ranks.submit([0, 2])
    ranks.run(0)
    assert (ranks.report(root).missing_ranks, root.unreadable) == ([1], [1])


def test_rank_0_stays_until_the_others_are_done_with_the_store(job):
    ranks = job(2)
    writer = ranks.submit([1])
    writer.advance(0)
    root = ranks.submit([0])
    for _ in range(3):
        root.advance(0)
    assert (root.is_collected, root.is_done) == (True, False)
    writer.advance(0)
    root.advance(0)
    assert root.is_done

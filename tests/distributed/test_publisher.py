"""A profiler that is one rank of two, whose fellow never reports."""

import pytest
import torch
import torch.distributed as dist

from trainer_plugins import LayerProfiler, load_reports, publisher
from trainer_plugins.distributed.courier import Courier
from trainer_plugins.distributed.reducer import Reducer


@pytest.fixture
def profiler(monkeypatch, tmp_path):
    """Its timeout is longer than any test may take, so a test that ends has not waited for it."""
    courier = Courier(dist.HashStore(), 0, 2)
    monkeypatch.setattr(publisher, "open_reducer", lambda timeout, warn: Reducer(courier, timeout, warn))
    monkeypatch.setattr(publisher, "_PATIENCE_WHEN_FAILING_S", 0.1)
    return LayerProfiler(torch.nn.Linear(2, 2), steps=[0], window=1, timeout=36000, log_dir=tmp_path, strict=True)


def test_neither_training_nor_a_crash_waits_for_the_other_rank(profiler, tmp_path):
    with pytest.raises(KeyboardInterrupt), profiler:
        for _ in range(5):
            with profiler.step():
                profiler.model(torch.ones(2))
        assert profiler.last_report.world_size == 1
        raise KeyboardInterrupt
    assert [report.missing_ranks for report in load_reports(tmp_path)] == [[1]]


def test_a_rank_that_runs_out_of_memory_saves_its_own_report(profiler, tmp_path, caplog):
    with pytest.raises(torch.OutOfMemoryError), profiler, profiler.step():
        profiler.model(torch.ones(2))
        raise torch.OutOfMemoryError("out of memory")
    (own,) = load_reports(tmp_path / "plugins/layers/ranks/0")
    assert f"Rank 0 ran out of memory. Its own report is in {own.path}." in caplog.messages

import json
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from tests.callbacks.faults import DISKS, STAGES, failing, train
from tests.callbacks.runs import BOTH, name_of, same_bits
from trainer_callbacks.lightning_steps import StepCounter
from trainer_plugins import load_reports

both_hosts = pytest.mark.parametrize("host", BOTH, ids=name_of)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    command = [sys.executable, "-m", "tests.callbacks.faults", str(folder)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads((folder / "outcomes.json").read_text())


@both_hosts
@pytest.mark.parametrize("stage", [*STAGES, *DISKS])
def test_a_fault_in_two_captures_costs_one_warning_and_no_bit(host, stage, outcomes):
    outcome = outcomes[f"{name_of(host)}, {stage}"]
    assert (outcome["same_bits"], outcome["installed"]) == (True, [])
    (warning,) = outcome["warnings"]
    assert {"unwritable disk": "file/run", "full disk": "No space left"}.get(stage, "planted fault") in warning


def test_captures_work_again_after_all_those_faults(outcomes):
    assert sorted(outcomes["after"]) == [[1, 1], [1, 1], [4, 1], [4, 1]]


@both_hosts
@pytest.mark.parametrize("stage", ["start", "after an op", "a marker", "writing"])
def test_strict_raises_the_fault(host, stage, tmp_path):
    with failing(stage), pytest.raises(RuntimeError, match="planted fault"):
        train(host, tmp_path, strict=True)


@both_hosts
def test_a_logger_that_refuses_our_scalars_costs_one_warning_and_no_report(host, tmp_path, monkeypatch, caplog):
    add_scalar = SummaryWriter.add_scalar
    monkeypatch.setattr(
        SummaryWriter,
        "add_scalar",
        lambda self, tag, *rest: 1 / 0 if tag.startswith("layers/") else add_scalar(self, tag, *rest),
    )
    train(host, tmp_path, strict=False)
    assert caplog.text.count("Could not log the scalars") == 1
    assert [report.step for report in load_reports(tmp_path)] == [1, 4]


def test_a_lightning_whose_loops_have_changed_costs_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(StepCounter, "end_batch", lambda self, profiler: self._trainer.renamed_attribute)
    assert same_bits(train(BOTH[0], tmp_path), train(BOTH[0], tmp_path, strict=False))
    assert caplog.text.count("Could not follow Lightning's steps") == 1

import copy
import pickle
import time
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner

from tests.callbacks.runs import (
    BATCH,
    FIRST_FLOPS,
    SECOND_FLOPS,
    Module,
    cell,
    counted,
    lightning_trainer,
    loader,
    our_steps,
    run_of,
    same_bits,
    timed,
)
from tests.leftovers import installed
from trainer_callbacks import lightning_steps
from trainer_callbacks.lightning import LayerProfilerCallback
from trainer_plugins import load_reports


def fit(root, model=None, *, options, data=None, validation=None, others=(), ckpt_path=None, **settings):
    trainer = lightning_trainer(root, [*others, LayerProfilerCallback(strict=True, **options)], **settings)
    trainer.fit(model or Module(), loader() if data is None else data, validation, ckpt_path=ckpt_path)
    return load_reports(root)


class Manual(Module):
    """Steps two optimizers after every `accumulate` batches."""

    def __init__(self, accumulate=1, wrapped=True):
        super().__init__()
        self.automatic_optimization = False
        self.accumulate, self.wrapped = accumulate, wrapped

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if (batch_idx + 1) % self.accumulate == 0:
            for optimizer in self.optimizers(use_pl_optimizer=self.wrapped):
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.AdamW(layer.parameters()) for layer in (self.first, self.second)]


MANUAL = {"gradient_clip_val": None, "max_steps": -1, "max_epochs": 1}


def test_with_two_optimizers_a_step_is_one_batch_and_scalars_line_up_with_the_loss(tmp_path):
    # global_step reads 0, 2, 4, 6: the first step at or past 5 is the fourth batch, which loggers call 3.
    (report,) = fit(tmp_path, Manual(), options={"steps": [5], "window": 2}, data=loader(8), **MANUAL)
    assert (report.step, report.timed_steps, report.context.micro_batches) == (6, 2, 1)
    assert cell(report, "first")["flops"] == cell(report, "first")["timed_flops"] == FIRST_FLOPS
    assert cell(report, "first", "backward")["flops"] == FIRST_FLOPS
    assert {row["phase"] for row in report.ops() if "addcdiv" in row["op"]} == {"optimizer"}
    assert our_steps(run_of(report)) == {(3,)}


def test_manual_accumulation_makes_one_step_of_several_batches(tmp_path):
    (report,) = fit(tmp_path, Manual(accumulate=3), options={"steps": [2], "window": 1}, data=loader(12), **MANUAL)
    assert (report.step, report.timed_steps, report.context.micro_batches) == (2, 1, 3)
    assert cell(report, "first")["flops"] == 3 * FIRST_FLOPS


def test_raw_optimizers_which_never_move_global_step_are_followed_by_batch(tmp_path):
    model = Manual(accumulate=2, wrapped=False)
    reports = fit(tmp_path, model, options={"steps": [0, 6], "window": 1}, data=loader(12), **MANUAL)
    assert [(each.step, each.timed_steps, each.context.micro_batches) for each in reports] == [(0, 1, 2), (6, 1, 2)]
    assert any("numbered by batch" in note for note in reports[1].notes)


def test_a_raw_fused_optimizer_which_leaves_versions_alone_is_followed_too(tmp_path):
    model = Manual(accumulate=2, wrapped=False)
    model.configure_optimizers = lambda: [
        torch.optim.AdamW(each.parameters(), fused=True) for each in model.children() if list(each.parameters())
    ]
    (report,) = fit(tmp_path, model, options={"steps": [4], "window": 1}, data=loader(12), **MANUAL)
    assert (report.step, report.timed_steps, report.context.micro_batches) == (4, 1, 2)


def test_a_forward_that_writes_to_a_weight_does_not_end_a_step(tmp_path):
    model = Manual(accumulate=2)
    model.first.register_forward_pre_hook(lambda layer, _: (layer.weight.detach().clamp_(-1, 1), None)[1])
    (report,) = fit(tmp_path, model, options={"steps": [2], "window": 1}, data=loader(12), **MANUAL)
    assert cell(report, "first")["flops"] == 2 * FIRST_FLOPS


def test_a_module_that_prepares_the_batch_leaves_its_fetch_in_the_data_phase(tmp_path):
    class Augmenting(Module):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch | {"x": self.dropout(batch["x"])}

    data = loader(on_row=lambda _: time.sleep(0.01))
    (report,) = fit(tmp_path, Augmenting(), options={"steps": [1], "window": 2}, data=data)
    assert report.totals("data")["host_us"] >= BATCH * 10_000


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
def test_a_trainer_can_be_copied_during_a_capture_as_for_a_spawned_worker(duplicate, tmp_path):
    class Copier(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            twin = duplicate(trainer.precision_plugin)
            owners.append(twin.clip_gradients.__self__ is twin)
            trainer.callbacks.remove(self)
            pickle.dumps(trainer)
            trainer.callbacks.append(self)

    owners = []
    lightning_trainer(tmp_path, [LayerProfilerCallback(steps=[1], window=1), Copier()], max_steps=3, logger=False).fit(
        Module(), loader()
    )
    assert owners == [True] * 3
    assert load_reports(tmp_path)[0].timed_steps == 1


def test_a_step_in_which_no_optimizer_is_seen_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(lightning_steps, "MAX_MANUAL_BATCHES", 4)
    (report,) = fit(tmp_path, Manual(accumulate=99), options={"steps": [0], "window": 1}, data=loader(12), **MANUAL)
    assert (report.timed_steps, cell(report, "first")["calls"]) == (1, 4)
    assert any("taken to end at batch 4" in note for note in report.notes)


def test_work_in_training_step_itself_is_the_models(tmp_path):
    class Busy(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx).sin()

    (report,) = fit(tmp_path, Busy(), options={"steps": [1], "window": 1})
    for rows in (report.ops(), report.timings()):
        owners = {
            row["op"][:8]: (row["layer"], row["phase"]) for row in rows if row["op"][:8] in ("aten.sin", "aten.cos")
        }
        assert owners == {"aten.sin": ("", "forward"), "aten.cos": ("", "backward")}
    assert cell(report, "")["calls"] == 1


def test_validation_in_the_middle_of_an_accumulation_is_left_out(tmp_path):
    validation = loader(2, on_row=lambda _: torch.ones(1).cosh(), shuffle=False)
    settings = {"val_check_interval": 1, "accumulate_grad_batches": 2, "max_steps": 4}
    plain = Module()
    lightning_trainer(tmp_path, [], **settings).fit(plain, loader(), validation)
    model = Module()
    (report,) = fit(tmp_path, model, options={"steps": [1], "window": 2}, validation=validation, **settings)
    assert same_bits(plain.state_dict(), model.state_dict())
    assert (report.timed_steps, cell(report, "first")["calls"]) == (2, 2)
    assert cell(report, "first")["flops"] == cell(report, "first")["timed_flops"] == 2 * FIRST_FLOPS
    assert [count(report, op) for count in (counted, timed) for op in ("aten.flip", "aten.cosh")] == [0] * 4


def test_a_checkpoint_saved_inside_a_step_is_left_out(tmp_path):
    class SlowToSave(Module):
        def on_save_checkpoint(self, checkpoint):
            torch.ones(1).cosh()

    saver = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint(tmp_path / "last.ckpt"))
    options = {"steps": [1], "window": 1}
    (report,) = fit(tmp_path, SlowToSave(), options=options, others=[saver], accumulate_grad_batches=2, max_steps=3)
    assert (report.timed_steps, counted(report, "aten.cosh"), timed(report, "aten.cosh")) == (1, 0, 0)


def test_after_a_resume_earlier_targets_are_dropped_and_later_ones_are_exact(tmp_path):
    saver = ModelCheckpoint(tmp_path, filename="saved", every_n_train_steps=4)
    callbacks = [saver, LayerProfilerCallback(steps=[3], strict=True)]
    lightning_trainer(tmp_path / "before", callbacks, max_steps=4, enable_checkpointing=True).fit(Module(), loader(4))
    options = {"steps": [2, 4, 7], "window": 1}
    reports = fit(tmp_path / "after", options=options, data=loader(4), ckpt_path=tmp_path / "saved.ckpt", max_steps=9)
    assert [(report.step, report.timed_steps) for report in reports] == [(4, 1), (7, 1)]
    assert our_steps(run_of(reports[0])) == {(4, 7)}


def test_early_stopping_keeps_the_steps_that_were_timed(tmp_path):
    stopper = EarlyStopping("val_loss", stopping_threshold=1e9, check_on_train_epoch_end=False)
    validation = loader(1, shuffle=False)
    (report,) = fit(tmp_path, options={"steps": [1]}, others=[stopper], validation=validation, val_check_interval=3)
    assert (report.timed_steps, report.context.complete) == (1, False)


def test_stopping_in_the_middle_of_an_accumulation_times_only_whole_steps(tmp_path):
    def stop(trainer, module, outputs, batch, batch_idx):
        trainer.should_stop = batch_idx == 6

    others = [LambdaCallback(on_train_batch_end=stop)]
    (report,) = fit(tmp_path, options={"steps": [1]}, others=others, accumulate_grad_batches=2)
    assert (report.timed_steps, cell(report, "first")["timed_flops"]) == (1, 2 * FIRST_FLOPS)


def test_a_step_that_returning_minus_one_postpones_is_captured_in_the_next_epoch(tmp_path):
    class Skipping(Module):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    (report,) = fit(tmp_path, Skipping(), options={"steps": [2]})
    assert (report.step, report.timed_steps, report.context.micro_batches) == (2, 3, 1)
    assert cell(report, "first")["flops"] == cell(report, "first")["timed_flops"] == FIRST_FLOPS


def test_stop_iteration_in_training_step_cuts_one_capture_short_and_not_the_next(tmp_path):
    model = Module({2: lambda: next(iter(()))})
    reports = fit(tmp_path, model, options={"steps": [1, 4], "window": 2})
    assert [(report.step, report.timed_steps) for report in reports] == [(1, 0), (4, 2)]


def test_fast_dev_run_counts_its_one_step(tmp_path):
    (report,) = fit(tmp_path, options={"steps": [0]}, fast_dev_run=True)
    assert (report.timed_steps, cell(report, "first")["flops"]) == (0, FIRST_FLOPS)


def test_a_second_fit_of_one_trainer_goes_on_from_its_global_step(tmp_path):
    callback = LayerProfilerCallback(steps=[1, 4], window=1, strict=True)
    trainer, model = lightning_trainer(tmp_path, [callback], max_steps=3), Module()
    trainer.fit(model, loader(3))
    trainer.fit(model, loader(3))
    assert callback.last_report.step == 1
    trainer.fit_loop.epoch_loop.max_steps = 6
    trainer.fit(model, loader(3))
    assert [(report.step, report.timed_steps) for report in load_reports(tmp_path)] == [(1, 1), (4, 1)]


def test_validate_and_the_tuners_trials_are_not_captured(tmp_path):
    callback = LayerProfilerCallback(steps=[0], window=1, strict=True)
    trainer, model = lightning_trainer(tmp_path, [callback], max_steps=2), Module()
    model.lr = 0.01
    trainer.validate(model, loader(2, shuffle=False), verbose=False)
    Tuner(trainer).lr_find(model, loader(), num_training=3, update_attr=False)
    assert callback.last_report is None
    trainer.fit(model, loader())
    assert [(report.step, report.timed_steps) for report in load_reports(tmp_path)] == [(0, 1)]


def test_a_source_that_is_no_dataloader_and_the_batch_transfer_are_data(tmp_path):
    class Transferring(Module):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            time.sleep(0.01)
            return batch

    def batches():
        for batch in list(loader()):
            time.sleep(0.02)
            yield batch

    (report,) = fit(tmp_path, Transferring(), options={"steps": [1], "window": 2}, data=batches(), max_steps=4)
    assert report.totals("data")["host_us"] >= 30_000


def test_every_logger_gets_the_scalars_and_the_run_is_tensorboards_though_it_is_not_first(tmp_path):
    table, board = CSVLogger(tmp_path / "csv"), TensorBoardLogger(tmp_path / "board")
    (report,) = fit(tmp_path, options={"steps": [1], "window": 1}, logger=[table, board], max_steps=3)
    assert str(run_of(report)) == board.log_dir
    assert our_steps(run_of(report)) == {(1,)}
    assert "layers/" in next(tmp_path.rglob("metrics.csv")).read_text().splitlines()[0]


@pytest.mark.parametrize("logger", [False, "csv"])
def test_with_no_tensorboard_logger_we_write_a_run_of_our_own(tmp_path, logger):
    (report,) = fit(tmp_path, options={"steps": [1], "window": 1}, logger=logger and CSVLogger(tmp_path), max_steps=3)
    assert run_of(report).parent == tmp_path / "runs"
    assert our_steps(run_of(report) / "layers") == {(1,)}


def test_lightnings_own_pytorch_profiler_keeps_its_trace(tmp_path):
    theirs = pl.profilers.PyTorchProfiler(dirpath=tmp_path, filename="theirs", schedule=None)
    (report,) = fit(tmp_path, options={"steps": [1], "window": 2}, profiler=theirs, max_steps=5)
    assert (report.timed_steps, cell(report, "first")["flops"]) == (0, FIRST_FLOPS)
    assert any("profiler" in note for note in report.notes)
    assert sum(event.name == "aten::tanh_backward" for event in theirs.function_events) >= 5


def test_an_exception_from_another_callback_leaves_nothing(tmp_path):
    broken = LambdaCallback(on_train_batch_start=lambda trainer, *_: 1 / (3 - trainer.global_step))
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, options={"steps": [1]}, others=[broken])
    assert installed() == []
    assert [report.timed_steps for report in load_reports(tmp_path)] == [1]


def test_an_exception_in_a_spawned_process_arrives_and_its_capture_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    model = Module({3: partial(int, "mine")})
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=r"ValueError: .*'mine'"):
        fit(tmp_path, model, options={"steps": [1]}, strategy="ddp_spawn", devices=1)
    (report,) = load_reports(tmp_path)
    assert (report.timed_steps, cell(report, "first")["flops"]) == (1, FIRST_FLOPS)
    assert any("ValueError" in note for note in report.notes)


def test_a_module_compiled_during_the_capture_ends_bit_identical(tmp_path):
    class Unlogged(Module):
        def training_step(self, batch, batch_idx):
            return self(**batch)["loss"]

    def weights(callbacks):
        torch.compiler.reset()
        model = Unlogged()
        model.plant = torch.nn.Identity()
        lightning_trainer(tmp_path, callbacks).fit(torch.compile(model, backend="aot_eager", fullgraph=True), loader())
        return model.state_dict()

    assert same_bits(weights([]), weights([LayerProfilerCallback(steps=[0], strict=True)]))
    (report,) = load_reports(tmp_path)
    assert (report.timed_steps, report.totals("forward")["flops"]) == (3, FIRST_FLOPS + SECOND_FLOPS)

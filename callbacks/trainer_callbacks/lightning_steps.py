"""Groups Lightning's batches into optimizer steps."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_plugins.profiler import LayerProfiler

MAX_MANUAL_BATCHES = 256
_SAMPLED_PARAMETERS = 8


class StepCounter:
    """Begins and ends a profiler's steps as one fit goes through its batches.

    A step ends with the batch that moves `global_step`. Under manual optimisation, an optimizer that is stepped
    without Lightning's wrapper never moves it. Such a step is seen by the version counters of a few parameters,
    which needs no hook, and failing that it is ended after `MAX_MANUAL_BATCHES`. A fused optimizer leaves those
    counters alone. Its first step shows by the state that it makes, and the others are taken to be as long.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._manual = False
        self._unwrapped = False
        self._in_batch = False
        self._batches = 0
        self._longest_step = MAX_MANUAL_BATCHES
        self._global_step = 0
        self._parameters: list[Any] | None = None
        self._version = 0
        self._logger_steps: dict[int, int] = {}

    def start_batch(self, profiler: "LayerProfiler") -> None:
        self._in_batch = True
        if profiler.in_step:
            return
        self._batches = 0
        self._global_step = step = self._trainer.global_step
        self._manual = not self._trainer.lightning_module.automatic_optimization
        if not self._manual:
            profiler.begin_step(step)
            return
        self._version = self._weights_version()
        batch = self._trainer.fit_loop.epoch_loop._batches_that_stepped
        by_batch = self._unwrapped and step == 0
        step = batch if by_batch else step
        was_capturing = profiler.capturing
        profiler.begin_step(step)
        if profiler.capturing and not was_capturing:
            self._logger_steps[step] = batch
            if by_batch:
                profiler.note("Steps are numbered by batch, because no optimizer moves Lightning's global_step.")

    def end_batch(self, profiler: "LayerProfiler") -> None:
        in_batch, self._in_batch = self._in_batch, False
        if not (in_batch and profiler.in_step):
            return
        self._batches += 1
        if self._trainer.global_step == self._global_step:
            if not self._manual:
                return
            # Once `global_step` has moved it can be trusted, and a forward that writes to a weight is no step.
            if not self._global_step and self._weights_version() != self._version:
                if any(optimizer.defaults.get("fused") for optimizer in self._trainer.optimizers):
                    self._longest_step = self._batches
            elif self._batches < self._longest_step:
                return
            else:
                profiler.note(f"No optimizer step could be seen, so a step is taken to end at batch {self._batches}.")
            self._unwrapped = True
        profiler.end_step(self._batches)

    def leave_epoch(self, profiler: "LayerProfiler") -> None:
        """Deal with a batch that -1 or StopIteration broke off, for which `on_train_batch_end` never comes.

        If it had not started, its step goes on in the next epoch, as the gradients do.
        """
        if not self._in_batch:
            return
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.current
        if self._trainer.global_step != self._global_step:
            self.end_batch(profiler)
        elif batches.started > batches.processed:
            profiler.abort("StopIteration broke off a batch")
        self._in_batch = False

    def logger_step(self, step: int) -> int:
        """Where a captured step lies on the loggers' x-axis, which counts batches under manual optimisation."""
        return self._logger_steps.get(step, step)

    def _weights_version(self) -> int:
        if self._parameters is None:
            self._parameters = []
            for optimizer in self._trainer.optimizers:
                trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
                self._parameters += trained[:: -(len(trained) // _SAMPLED_PARAMETERS + 1)]
        versions = sum(parameter._version for parameter in self._parameters)
        return int(versions) + sum(len(optimizer.state) for optimizer in self._trainer.optimizers)

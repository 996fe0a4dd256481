"""The steps of a run, with what happens between them: metrics, validation and saving."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rich.console import Console

from ..data.mmlu import Questions
from ..errors import UserError
from ..reporting.metrics import StepRecord, training_line, validation_line
from ..reporting.progress import StepProgress, notifier
from ..reporting.trackers import Trackers
from ..runtime.saver import Arrays, Saver
from ..runtime.trainer import Trainer
from ..runtime.world import World
from ..storage.checkpoints import RunState
from ..storage.run_folder import RunFolder
from .job import Job

MOST_SKIPPED_STEPS = 25
"""Steps in a row that may be skipped before the run is given up."""
RETRY_SECONDS = 5


class Loop:
    """Only rank 0 has the `folder` and the `trackers`. `state` is where the run stands."""

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        world: World,
        folder: RunFolder | None,
        state: RunState,
        console: Console,
        questions: Questions | None,
        trackers: Trackers | None,
    ) -> None:
        assert job.data
        self._options, (self._dataset, self._steps) = job.options, job.data
        self._questions, self._trackers = questions, trackers
        self._config = job.adapters.config_text(job.source)
        self._trainer, self._world, self._gate = trainer, world, world.sentinel.gate
        self._folder, self._state, self._console = folder, state, console
        self._saver = Saver(world, job.options.save_steps, notifier(console))
        self._saves, self._first, self._num_skipped = not job.options.random_weights, state.step, 0
        self._last_good = state
        """Skipped steps leave the tensors as they were then."""
        self.recent: deque[StepRecord] = deque(maxlen=101)

    def run(self) -> None:
        sentinel, total, folder = self._world.sentinel, self._steps.total, self._folder
        sentinel.rescue = self._rescue if self._saves else None
        with StepProgress(self._console, total) as progress, sentinel.watching(self._trainer.doing):
            # A run may have been stopped between a step and its validation.
            if self._world.share(folder and self._first not in folder.metrics.eval_losses):
                self._validate()
            for step in range(self._first + 1, total + 1):
                record = self._step(step)
                progress.advance(record, _is_due(step, self._options.logging_steps, total))
                self._validate()
                if self._num_skipped == min(MOST_SKIPPED_STEPS, total):
                    self._saver.wait()
                    raise UserError(
                        f"{self._num_skipped} steps in a row had a loss or gradient that was not "
                        "finite. Try a lower learning_rate or a wider dtype, and check the model's "
                        "weights."
                    )
        self._finish()
        sentinel.rescue = None

    def _step(self, step: int) -> StepRecord:
        is_due = self._saver.is_due(step) and self._saves
        update = self._trainer.compute(step)
        if is_due:
            self._saver.wait()
        with self._gate.updating():
            record = self._trainer.apply(step, update)
            self.recent.append(record)
            self._num_skipped = (self._num_skipped + 1) * record.skipped
            self._state = replace(self._state, step=step, **self._trainer.scaling())
            self._last_good = self._last_good if record.skipped else self._state
            is_logged = _is_due(step, self._options.logging_steps, self._steps.total)
            if is_logged or record.skipped:
                self._log(training_line(record))
            if is_due and not record.skipped and step < self._steps.total:
                self._save(self._write_checkpoint)
        return record

    def _validate(self) -> None:
        step, options, folder = self._state.step, self._options, self._folder
        interval = options.eval_steps or self._steps.per_epoch
        has_rows, is_due = len(self._dataset.validation), _is_due(step, interval, self._steps.total)
        if not (step and is_due and (has_rows or self._questions)):
            return
        values = {}
        if has_rows:
            values["eval_loss"] = self._trainer.evaluate(self._dataset.validation)
            self._console.print(f"step {step}: validation loss {values['eval_loss']:.4f}")
        if questions := self._questions:
            losses = self._trainer.score(questions.examples)
            values["mmlu_accuracy"] = questions.result(losses)["accuracy"]
            self._console.print(f"step {step}: MMLU accuracy {values['mmlu_accuracy']:.1%}")
        self._log(validation_line(step, values))
        # Saving by the clock would miss the best step.
        is_best = self._world.share(folder and folder.metrics.best_step() == step)
        if is_best and self._saves and not options.save_steps and step < self._steps.total:
            self._saver.wait()
            with self._gate.updating():
                self._save(self._write_checkpoint)

    def _log(self, line: dict[str, Any]) -> None:
        if self._folder and self._trackers:
            with self._world.sentinel.watching(None):
                self._folder.metrics.add(line)
                self._trackers.log(line)

    def _finish(self) -> None:
        """On a full disk, the user gets as long to make room as a stalled run would get."""
        deadline = time.monotonic() + self._world.sentinel.patience
        while self._saves:
            self._saver.wait()
            with self._gate.updating():
                self._save(self._write_result)
            self._saver.wait()
            if not self._saver.fault:
                break
            if self._world.share(time.monotonic() > deadline):
                raise UserError(f"{self._saver.fault} Make room, and run the same command again.")
            time.sleep(min(RETRY_SECONDS, self._world.sentinel.patience))

    def _save(
        self, write: Callable[[RunState, Arrays], str], state: RunState | None = None
    ) -> None:
        state = state or self._state
        self._saver.start(state.step, self._trainer.tensors(), partial(write, state))

    def _write_checkpoint(self, state: RunState, arrays: Arrays) -> str:
        assert self._folder
        config, limit = self._config, self._options.save_total_limit
        return self._folder.save_checkpoint(state, config, limit, arrays)

    def _write_result(self, state: RunState, arrays: Arrays) -> str:
        """A last checkpoint lets the run be extended, but the adapter matters more."""
        assert self._folder
        try:
            written = self._write_checkpoint(state, arrays)
        except UserError as error:
            written = f"no last checkpoint ({error}), but"
        else:
            written += ", and"
        self._folder.save_adapter(self._config, arrays)
        return f"{written} the adapter"

    def _rescue(self) -> str:
        """The sentinel calls this, on every rank, while the main thread is held or busy."""
        self._saver.wait()
        if self._last_good.step > (self._saver.saved_step or self._first):
            self._save(self._write_checkpoint, self._last_good)
            self._saver.wait()
        if saved := self._saver.saved_step or self._first:
            return f"The same command goes on from step {saved}."
        return "No step was saved."


def _is_due(step: int, interval: int, last: int) -> bool:
    return step % interval == 0 or step == last

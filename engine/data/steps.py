"""Which examples make each step. Every rank works this out from the seed."""

from math import ceil

import numpy as np

from ..config import Options
from ..planning.workload import ModelShape, Workload
from .examples import Examples

SAMPLED_STEPS = 33
SEARCHED_EPOCHS = 100


class Steps:
    """An epoch visits every example once, so its last step may be short."""

    def __init__(self, examples: Examples, batch_size: int, options: Options) -> None:
        self.examples, self.batch_size = examples, batch_size
        self.shuffle, self.seed = options.shuffle, options.seed
        self.per_epoch = ceil(len(examples) / batch_size)
        self.total = options.max_steps or max(
            1, ceil(round(options.num_train_epochs * self.per_epoch, 9))
        )
        self._epoch, self._order = -1, np.arange(len(examples))

    def indices(self, step: int) -> np.ndarray:
        """The examples of a step, which counts from 1."""
        epoch, place = divmod(step - 1, self.per_epoch)
        if self.shuffle and epoch != self._epoch:
            generator = np.random.default_rng([self.seed, epoch + 1])
            self._epoch, self._order = epoch, generator.permutation(len(self.examples))
        return self._order[place * self.batch_size : (place + 1) * self.batch_size]

    def workload(self, model: ModelShape, validation: Examples) -> Workload:
        """For the planner. The typical step is the median, by tokens, of some full ones."""
        lengths = self.examples.lengths
        num_full = max(1, len(lengths) // self.batch_size)
        sample = [self.indices(1 + n) for n in range(0, num_full, ceil(num_full / SAMPLED_STEPS))]
        typical = sorted(sample, key=lambda indices: lengths[indices].sum())[len(sample) // 2]
        every = np.concatenate([lengths, validation.lengths])
        return Workload(
            model,
            tuple(lengths[typical].tolist()),
            tuple(self.examples.supervised[typical].tolist()),
            tuple(self._heaviest().tolist()),
            int(every.max()),
            int(every.min()),
        )

    def _heaviest(self) -> np.ndarray:
        """The lengths in the step with the most tokens."""
        lengths = self.examples.lengths
        if self.total > SEARCHED_EPOCHS * self.per_epoch:
            return np.sort(lengths)[-self.batch_size :]  # in so many draws, these may meet
        return max((lengths[self.indices(step)] for step in range(1, self.total + 1)), key=np.sum)

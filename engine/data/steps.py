"""Which examples make each step. Every rank works this out from the seed."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from ..config import Options
from ..planning.workload import ModelShape, Workload
from .examples import Examples
from .prefixes import in_prefix_order

SAMPLED_STEPS = 33
SEARCHED_EPOCHS = 100


class Steps:
    """An epoch visits every example as often as its weight says, so its last step may be short."""

    def __init__(
        self, examples: Examples, batch_size: int, options: Options, weights: Sequence[float] = (1,)
    ) -> None:
        self.examples, self.batch_size = examples, batch_size
        self.shuffle, self.seed = options.shuffle, options.seed
        self._members = [np.flatnonzero(examples.owners == owner) for owner in range(len(weights))]
        self._visits = [
            ceil(round(len(m) * w, 6)) for m, w in zip(self._members, weights, strict=True)
        ]
        self.epoch_examples = sum(self._visits)
        self.per_epoch = ceil(self.epoch_examples / batch_size)
        self.total = options.max_steps or max(
            1, ceil(round(options.num_train_epochs * self.per_epoch, 9))
        )
        self._epoch, self._order = -1, np.arange(0)

    def indices(self, step: int) -> np.ndarray:
        """The examples of a step, which counts from 1."""
        epoch, place = divmod(step - 1, self.per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._order_of(epoch)
        return self._order[place * self.batch_size : (place + 1) * self.batch_size]

    def workload(self, model: ModelShape, validation: Examples, may_share: bool) -> Workload:
        """For the planner. The typical step is the median, by tokens, of some full ones."""
        lengths = self.examples.lengths
        num_full = max(1, self.epoch_examples // self.batch_size)
        sample = [self.indices(1 + n) for n in range(0, num_full, ceil(num_full / SAMPLED_STEPS))]
        typical = sorted(sample, key=lambda indices: lengths[indices].sum())[len(sample) // 2]
        prefixes = None
        if may_share:
            typical, prefixes = in_prefix_order(self.examples, typical)
        every = np.concatenate([lengths, validation.lengths])
        return Workload(
            model,
            tuple(lengths[typical].tolist()),
            tuple(self.examples.supervised[typical].tolist()),
            tuple(self._heaviest().tolist()),
            int(every.max()),
            int(every.min()),
            prefixes,
            self.examples.are_pairs,
        )

    def _everyone(self) -> np.ndarray:
        """Each example, as often as one epoch can visit it."""
        pairs = zip(self._members, self._visits, strict=True)
        return np.concatenate([m.repeat(ceil(count / max(1, len(m)))) for m, count in pairs])

    def _order_of(self, epoch: int) -> np.ndarray:
        """Where a weight is no whole number, each epoch takes up where the last one left off."""
        visited = []
        for members, count in zip(self._members, self._visits, strict=True):
            if self.shuffle and count % max(1, len(members)):
                members = np.random.default_rng([self.seed, 0]).permutation(members)
            visited.append(members[(np.arange(count) + epoch * count) % max(1, len(members))])
        order, generator = np.concatenate(visited), np.random.default_rng([self.seed, epoch + 1])
        return generator.permutation(order) if self.shuffle else order

    def _heaviest(self) -> np.ndarray:
        """The lengths in the step with the most tokens."""
        lengths = self.examples.lengths
        if self.total > SEARCHED_EPOCHS * self.per_epoch:  # in so many draws, the longest may meet
            return np.sort(lengths[self._everyone()])[-self.batch_size :]
        return max((lengths[self.indices(step)] for step in range(1, self.total + 1)), key=np.sum)

"""Each sequence's summed loss under the model as it is, on every rank."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..data.examples import Examples
from ..data.micro_batches import MicroBatcher
from .executor import Executor
from .transfers import Transfers
from .world import World

STRIDE = 256
"""The examples in one run of the pipeline: enough to fill it, and to find their common prefixes."""


def score(
    world: World,
    executor: Executor,
    transfers: Transfers,
    batcher: MicroBatcher,
    examples: Examples,
    advance: Callable[[int], None] = lambda count: None,
) -> np.ndarray:
    """The examples must not be pairs, and the layers must be in evaluation mode."""
    own: dict[int, float] = {}
    for start in range(0, len(examples), STRIDE):
        batches = batcher.rows(examples, np.arange(start, min(start + STRIDE, len(examples))), 0)
        found: dict[int, Tensor] = {}
        executor.run(batches, transfers, None, lambda i, x: found.setdefault(i, x).sum())  # noqa: B023
        for index, losses in found.items():
            own |= zip(batches[index].examples.tolist(), losses.tolist(), strict=True)
        advance(min(STRIDE, len(examples) - start))
    every = {index: loss for each in world.gather(own) for index, loss in each.items()}
    return np.array([every[index] for index in range(len(examples))])

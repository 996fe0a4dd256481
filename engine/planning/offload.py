"""What may be kept in host memory, and in which order a stage gives things up to fit."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple


class Level(IntEnum):
    """In order of cost. Each level includes those before it."""

    NONE = 0
    EMBEDDING = 1
    ACTIVATIONS = 2
    OPTIMIZER = 3
    LAYERS = 4


class Offload(NamedTuple):
    """What of a chunk is in host memory."""

    embedding: bool = False
    activations: bool = False
    """The input that each of its layers but the first saves for the backward pass."""
    optimizer: bool = False
    num_layers: int = 0
    head: bool = False


RESIDENT = Offload()


class Allowance(NamedTuple):
    """How far the planner may go, and what the user has put in host memory already."""

    most: Level = Level.LAYERS
    least: Level = Level.NONE
    parts: frozenset[int] = frozenset()
    """Counted from the embedding, 0, through the decoder layers to the head."""


class Saving(NamedTuple):
    """What a stage does to save memory."""

    level: Level
    num_recomputed: int
    num_offloaded: int


@lru_cache(maxsize=4096)
def savings(num_layers: int, recompute: str, least: Level, most: Level) -> Sequence[Saving]:
    """From the fastest to the leanest. The embedding costs next to nothing, so it goes first."""
    fewest = num_layers if recompute == "full" else 0
    all_recomputed = 0 if recompute == "none" else num_layers
    first = max(least, min(most, Level.EMBEDDING))
    offloaded = num_layers if least == Level.LAYERS else 0
    found = [Saving(least, fewest, offloaded)]
    found += [Saving(first, count, offloaded) for count in range(fewest, all_recomputed + 1)]
    for level in map(Level, range(first + 1, most + 1)):
        counts = range(1, num_layers + 1) if level == Level.LAYERS else [0]
        found += [Saving(level, all_recomputed, count) for count in counts]
    return list(dict.fromkeys(found))


def spread(layers: range, count: int, fixed: frozenset[int]) -> list[int]:
    """`count` of these layers: the fixed ones, and others as far apart as they can be.

    The resident layers between two offloaded ones give the second one's copy time to arrive.
    """
    free = [index for index in layers if index not in fixed]
    more = count - (len(layers) - len(free))
    chosen = {free[(2 * each + 1) * len(free) // (2 * more)] for each in range(more)}
    return [index for index in layers if index in fixed or index in chosen]

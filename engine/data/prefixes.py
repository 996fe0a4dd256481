"""Finds the tokens with which a step's examples start alike."""

from itertools import pairwise

import numpy as np

from ..planning.packing import Prefixes
from .examples import Examples


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count


def in_prefix_order(examples: Examples, indices: np.ndarray) -> tuple[np.ndarray, Prefixes]:
    """The same examples, with those that start alike next to each other."""
    ids = [[sequence[0] for sequence in examples.sequences(index)] for index in indices]
    order = sorted(range(len(ids)), key=lambda place: ids[place][0].tobytes())
    lengths = examples.lengths[indices[order]].tolist()
    within = (sum(common_length(*pair) for pair in pairwise(ids[place])) for place in order)
    return indices[order], Prefixes(
        tuple(lengths),
        tuple(length - shared for length, shared in zip(lengths, within, strict=True)),
        (0, *(common_length(ids[a][0], ids[b][0]) for a, b in pairwise(order))),
    )

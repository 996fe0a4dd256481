"""Cuts a step's examples into rows of about equal cost."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple


class Prefixes(NamedTuple):
    """A step's examples, with those that start alike next to each other."""

    lengths: tuple[int, ...]
    alone: tuple[int, ...]
    """The tokens that each needs in a row of its own. The sides of a pair share their prompt."""
    common: tuple[int, ...]
    """How many it starts with that the one before it starts with too."""

    def tokens(self, row: Sequence[int]) -> int:
        """The most that these neighbours need together."""
        return sum(self.alone[i] for i in row) - sum(self.common[i] for i in row[1:])


def pack(
    lengths: Sequence[int], row_tokens: int, num_replicas: int, attention_span: float
) -> list[list[list[int]]]:
    """Each replica's rows, costliest first; a row lists indices into `lengths`.

    A row holds at most `row_tokens` tokens, or one longer example. An example of `attention_span`
    tokens costs twice as much per token as a short one.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])

    def deal(count: int) -> list[tuple[float, int, list[int]]]:
        # Longest first, each into the cheapest row, or into a new one if that has no room.
        count = min(len(lengths), ceil(count / num_replicas) * num_replicas)
        rows: list[tuple[float, int, list[int]]] = [(0.0, 0, []) for _ in range(count)]
        for index in order:
            length = lengths[index]
            fits = not rows[0][2] or rows[0][1] + length <= row_tokens
            cost, tokens, row = heapq.heappop(rows) if fits else (0.0, 0, [])
            row.append(index)
            heapq.heappush(rows, (cost + length + length**2 / attention_span, tokens + length, row))
        return rows

    count = ceil(sum(min(length, row_tokens) for length in lengths) / row_tokens)
    rows = deal(count)
    while len(rows) > ceil(count / num_replicas) * num_replicas:
        count = len(rows)  # the rows opened late are light: deal again with them from the start
        rows = deal(count)
    ranked = [row for _, _, row in sorted(rows, reverse=True)]
    return [ranked[replica::num_replicas] for replica in range(num_replicas)]


def pack_shared(
    prefixes: Prefixes, row_tokens: int, most_keys: int, num_replicas: int
) -> list[list[list[int]]]:
    """Like `pack`, but rows are runs of neighbours, as even as runs can be.

    Unshared, the examples of a row have at most `most_keys` tokens, unless there is only one.
    """

    def cut(limit: int) -> list[list[int]]:
        rows: list[list[int]] = []
        tokens = keys = 0
        for index, (length, alone, common) in enumerate(zip(*prefixes, strict=True)):
            tokens, keys = tokens + alone - common, keys + length
            if not rows or tokens > limit or keys > most_keys:
                rows.append([])
                tokens, keys = alone, length
            rows[-1].append(index)
        return rows

    count = ceil(len(cut(row_tokens)) / num_replicas) * num_replicas
    least = bisect_left(range(row_tokens), True, key=lambda limit: len(cut(limit)) <= count)
    ranked = sorted(cut(least), key=prefixes.tokens, reverse=True)
    return [ranked[replica::num_replicas] for replica in range(num_replicas)]


def padded(tokens: int, multiple: int, bucketed: bool) -> int:
    """A row's length on a device that wants a multiple of `multiple`.

    Bucketed, there are eight lengths to an octave, so that a few CUDA graphs serve all rows.
    """
    if bucketed:
        multiple = max(2 * multiple, 2 ** (tokens - 1).bit_length() // 16)
    return ceil(tokens / multiple) * multiple

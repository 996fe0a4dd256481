"""Partitioners: plain functions from a `Problem` to the number of decoder layers in each chunk."""

import operator
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, pairwise, permutations
from typing import Any

from ..errors import UserError
from .offload import Level
from .problem import Counts, Problem

Partitioner = Callable[[Problem], Counts]

SEARCH_PASSES = 40_000
"""The passes that `search` may simulate, which bounds its time on large problems."""


def uniform(problem: Problem) -> Counts:
    """Equal numbers of layers; the first chunks take what is left over."""
    each, extra = divmod(problem.num_layers, problem.num_chunks)
    return [each + (chunk < extra) for chunk in range(problem.num_chunks)]


def by_bytes(problem: Problem) -> Counts:
    """Fills each card with weights to the same share, as transformers' `balanced` map does."""

    def share(stage: int, counts: Counts) -> float:
        memory = min(card.memory_bytes for card in problem.cards[stage])
        return problem.load(stage, counts).weight_bytes / memory

    return balance(problem, share)


def by_time(problem: Problem) -> Counts:
    """Evens out the time of layers and head, with no regard for memory."""

    def seconds(stage: int, counts: Counts) -> float:
        layers = sum(counts[chunk] for chunk in problem.schedule.chunks_of(stage))
        has_head = stage == problem.schedule.placement[-1]
        return layers * problem.layer_seconds(stage) + has_head * problem.head_seconds()

    return balance(problem, seconds)


def minmax(problem: Problem, any_split: bool = True) -> Counts:
    """The least time of the busiest stage, recomputation included, among partitions that fit.

    Where layers must be offloaded, every card is filled first.
    """

    def cost(stage: int, counts: Counts) -> tuple[int, int, float]:
        load = problem.load(stage, counts)
        return load.excess_bytes, load.num_offloaded, round(load.seconds, 9)

    return balance(problem, cost, any_split and problem.allowance.most < Level.LAYERS)


def search_start(problem: Problem) -> Counts:
    """A stage with unequal chunks may recompute less, but it leaves its neighbours waiting."""
    return minmax(problem, any_split=False)


def search(problem: Problem) -> Counts:
    """Moves one layer at a time for as long as the simulated step gets shorter."""
    best = tuple(search_start(problem))
    if not problem.fits(best) or any(load.num_offloaded for load in problem.loads(best)):
        return best
    seconds, tried = problem.step_seconds(best), {best}
    budget = SEARCH_PASSES // (2 * problem.num_chunks * len(problem.rows.tokens))
    while len(tried) < budget:
        moves = {
            tuple(count - (chunk == giver) + (chunk == taker) for chunk, count in enumerate(best))
            for giver, taker in permutations(range(problem.num_chunks), 2)
            if best[giver] and abs(giver - taker) <= 16
        }
        hopeful = sorted((problem.least_seconds(m), m) for m in moves - tried if problem.fits(m))
        for bound, move in hopeful[: budget - len(tried)]:
            if bound < seconds:
                tried.add(move)
                if (found := problem.step_seconds(move)) < seconds * 0.999:
                    best, seconds = move, found
                    break
        else:
            break
    return best


def balance(
    problem: Problem, cost: Callable[[int, Counts], Any], any_split: bool = False
) -> Counts:
    """Minimises the largest `cost(stage, counts)`, which must not fall as a stage gains layers.

    From shares that follow the cards' speeds, the costliest stage hands a layer to the one that
    costs least with it, for as long as that helps. Since layers are alike, that is exact. A stage
    with two chunks shares its layers so that both take about the same time; with `any_split`, as
    nearly so as its least cost allows.
    """
    stages, last = range(problem.num_stages), problem.num_chunks - 1
    head = int(problem.head_seconds() / problem.layer_seconds(problem.schedule.placement[last]))

    def splits(stage: int, total: int) -> Iterator[list[int]]:
        """The stage's part of a partition, the most even first."""
        first, second = operator.itemgetter(0, -1)(problem.schedule.chunks_of(stage))
        even = max(0, (total - head * (second == last)) // 2)
        shares = range(total + 1) if any_split and first != second else [even]
        for share in sorted(shares, key=lambda share: abs(share - even)):
            counts = [0] * problem.num_chunks
            counts[first] = total - share
            counts[second] += share
            yield counts

    @cache
    def cheapest(stage: int, total: int) -> tuple[Any, list[int]]:
        return min(((cost(stage, c), c) for c in splits(stage, total)), key=operator.itemgetter(0))

    @cache
    def rank(stage: int, total: int) -> tuple[Any, int, int]:
        """Of equal costs, the one whose newest layer is in the earlier chunk is the lower."""
        grown = map(operator.gt, next(splits(stage, total)), next(splits(stage, total - 1)))
        return cheapest(stage, total)[0], list(grown).index(True), stage

    rates = list(accumulate((1 / problem.layer_seconds(stage) for stage in stages), initial=0))
    totals = [b - a for a, b in pairwise(round(problem.num_layers * r / rates[-1]) for r in rates)]
    while len(stages) > 1:
        *_, giver = worst = max(rank(stage, totals[stage]) for stage in stages if totals[stage])
        *_, taker = best = min(rank(stage, totals[stage] + 1) for stage in stages if stage != giver)
        if best > worst:
            break
        totals[giver] -= 1
        totals[taker] += 1
    parts = (cheapest(stage, totals[stage])[1] for stage in stages)
    return list(map(sum, zip(*parts, strict=True)))


BUILT_IN: dict[str, Partitioner] = {
    "auto": search,
    "uniform": uniform,
    "bytes": by_bytes,
    "time": by_time,
    "minmax": minmax,
    "search": search,
}


def read_partition(text: str, num_layers: int) -> Partitioner | tuple[int, ...]:
    """The `partition` option: a partitioner, or the counts themselves."""
    if text in BUILT_IN:
        return BUILT_IN[text]
    if re.fullmatch(r"\[?\s*\d+([\s,]+\d+)*[\s,]*\]?", text):
        counts = tuple(map(int, re.findall(r"\d+", text)))
        if sum(counts) != num_layers:
            raise UserError(
                f"partition {text} adds up to {sum(counts)}, but the model has {num_layers} "
                f"layers. Give each chunk's number of layers, such as {_mend(counts, num_layers)}."
            )
        return counts
    if not re.fullmatch(r"[A-Za-z_][\w.]*[.:]\w+", text):
        raise UserError(
            f"partition {text!r} is neither layer counts such as {_mend((), num_layers)}, nor "
            f"module:function, nor one of {', '.join(BUILT_IN)}."
        )
    return _imported(text)


def _mend(counts: tuple[int, ...], num_layers: int) -> str:
    """The right spelling of counts that were meant as boundaries; otherwise, even counts."""
    if counts and counts[-1] == num_layers and list(counts) == sorted(counts):
        mended = [b - a for a, b in zip((0, *counts), counts, strict=False) if b]
    else:
        parts = len(counts) or 2
        mended = [(num_layers + parts - 1 - part) // parts for part in range(parts)]
    return ",".join(map(str, mended))


def _imported(path: str) -> Partitioner:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UserError(f"partition: cannot import {path}: {error}") from None
    if not callable(function):
        raise UserError(f"partition: {path} is not a function.")

    def checked(problem: Problem) -> Counts:
        answer = function(problem)
        try:
            counts = list(map(operator.index, answer))
        except TypeError:
            counts = []
        if (
            len(counts) != problem.num_chunks
            or sum(counts) != problem.num_layers
            or min(counts) < 0
        ):
            raise UserError(
                f"partition: {path} returned {answer!r}, but should return {problem.num_chunks} "
                f"whole numbers that add up to {problem.num_layers}."
            )
        return counts

    return checked

"""Searches for the fastest layout that fits."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

from .memory import Chunk
from .offload import Allowance, Level, spread
from .partitioners import search, search_start
from .problem import Load, Problem
from .profiles import Profile
from .request import Request
from .rows import Rows, packings
from .schedules import Schedule, in_flight
from .simulator import Span
from .workload import Workload

SCREENING_PASSES = 50_000
"""The passes to simulate over all candidate layouts, which bounds the time on large problems."""
NUM_FINALISTS = 3
OFFLOAD_PRICE = 0.25
"""The share of time that is worth as much as a whole model's layers less in host memory."""


@dataclass(frozen=True)
class Plan:
    """A layout, and what it is predicted to cost. Rank = stage x num_replicas + replica."""

    schedule: Schedule
    num_replicas: int
    micro_batch_tokens: int
    largest_row: int
    """The most tokens that a row can have, filler included."""
    cuda_graphs: bool
    most_keys: int
    """The most tokens that a row's examples may have unshared; 0 if prefixes are not shared."""
    chunks: tuple[Chunk, ...]
    loads: tuple[Load, ...]
    num_micro_batches: int
    """On the busiest replica in the typical step, like the times below."""
    step_seconds: float
    tokens_per_second: float
    timeline: list[Span]
    most_micro_batches: int
    """On any replica in any step."""
    allowance: Allowance
    host_excess_bytes: int

    @property
    def fits(self) -> bool:
        return not self.host_excess_bytes and not any(load.excess_bytes for load in self.loads)

    @property
    def host_bytes(self) -> int:
        """What all ranks together keep in host memory."""
        return self.num_replicas * sum(load.host_bytes for load in self.loads)

    def layers(self, chunk: int) -> range:
        """A chunk's decoder layers."""
        edges = [0, *accumulate(each.num_layers for each in self.chunks)]
        return range(edges[chunk], edges[chunk + 1])

    def recomputed(self, chunk: int) -> range:
        return self.layers(chunk)[: self.chunks[chunk].num_recomputed]

    def offloaded(self, chunk: int) -> list[int]:
        fixed = frozenset(part - 1 for part in self.allowance.parts)
        return spread(self.layers(chunk), self.chunks[chunk].offload.num_layers, fixed)

    def rows_to_fill(self, stage: int) -> int:
        """A step of this many micro-batches takes the stage to its peak of memory."""
        most = self.most_micro_batches
        return min(most, 1 + max(map(sum, in_flight(self.schedule, most)[stage])))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The search makes millions of tuples and no cycles; collecting takes a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def make_plan(workload: Workload, profile: Profile, request: Request) -> Plan:
    """The fastest layout that fits; if none does, the one that comes closest."""
    request, (problem, counts) = _least_offload(workload, profile, request)
    if problem.fits(counts):
        finalists = _screen(workload, profile, request)
        if request.partition is search:
            finalists = [(each, tuple(search(each))) for each, _ in finalists]
        problem, counts = min(finalists or [(problem, counts)], key=lambda found: _score(*found))
        if (
            request.allowance.most == Level.EMBEDDING
            and problem.chunks(counts)[0].offload.embedding
        ):
            # It may have bought next to nothing.
            none = request.allowance._replace(most=Level.NONE)
            resident = Problem(
                workload, profile, problem.schedule, problem.rows, request.recompute, none
            )
            if resident.fits(counts) and _score(resident, counts) <= _score(problem, counts):
                problem = resident
    seconds, pace = problem.step_seconds(counts), problem.pace(counts)
    return Plan(
        problem.schedule,
        problem.rows.num_replicas,
        problem.rows.target_tokens,
        problem.rows.largest,
        problem.rows.graphs,
        problem.rows.most_keys,
        tuple(problem.chunks(counts)),
        tuple(load._replace(seconds=pace * load.seconds) for load in problem.loads(counts)),
        len(problem.rows.tokens),
        seconds,
        sum(workload.lengths) / seconds,
        problem.simulate(counts),
        problem.rows.most,
        problem.allowance,
        problem.host_excess_bytes(problem.loads(counts)),
    )


def replay(plan: Plan, workload: Workload, profile: Profile, recompute: str) -> float:
    """The step's seconds under the same layout, with other timings."""
    how = plan.num_replicas, plan.cuda_graphs, plan.most_keys > 0
    rows = Rows(workload, profile, plan.micro_batch_tokens, *how)
    problem = Problem(workload, profile, plan.schedule, rows, recompute, plan.allowance)
    return problem.step_seconds([chunk.num_layers for chunk in plan.chunks])


Candidate = tuple[Problem, tuple[int, ...]]


def closest_fit(workload: Workload, profile: Profile, request: Request) -> Candidate:
    """Any layout that fits, found quickly; or else the one that overflows its cards least."""
    missed = []
    for problem in _problems(workload, profile, request, True):
        counts = _partition(problem, request)
        if problem.fits(counts):
            return problem, counts
        missed.append((problem, counts))
    return min(missed, key=lambda found: found[0].excess_bytes(found[1]))


def _least_offload(
    workload: Workload, profile: Profile, request: Request
) -> tuple[Request, Candidate]:
    """The request, allowed no more offloading than some layout needs; and its `closest_fit`."""
    most, least, _ = request.allowance
    room = sum(card.memory_bytes - card.context_bytes for card in profile.cards)
    hopeful = room >= workload.model.num_layers * workload.model.layer_bytes
    for level in range(max(least, Level.EMBEDDING), most) if hopeful else ():
        held = replace(request, allowance=request.allowance._replace(most=Level(level)))
        problem, counts = closest_fit(workload, profile, held)
        if problem.fits(counts):
            return held, (problem, counts)
    return request, closest_fit(workload, profile, request)


def _screen(workload: Workload, profile: Profile, request: Request) -> list[Candidate]:
    """The best few layouts. Two bounds, each cheaper than the next step, spare most of the work."""
    bounded: list[tuple[float, Candidate]] = []
    cutoff = float("inf")
    problems = sorted(_problems(workload, profile, request, False), key=_ideal_seconds)
    fitting = _fitter(problems, request)
    for problem in problems:
        if _ideal_seconds(problem) > cutoff:
            break
        room = sum(cards[0].memory_bytes - cards[0].context_bytes for cards in problem.cards)
        resident = request.allowance.most < Level.LAYERS and not request.allowance.parts
        if resident and room < problem.num_layers * workload.model.layer_bytes:
            continue
        if counts := fitting(problem):
            bounded.append((problem.least_seconds(counts), (problem, counts)))
            if bounded[-1][0] < cutoff / 1.25:
                cutoff = min(cutoff, 1.02 * _score(problem, counts))

    scored: list[tuple[float, Candidate]] = []
    budget = SCREENING_PASSES
    for bound, (problem, counts) in sorted(bounded, key=lambda entry: entry[0]):
        if scored and (budget < 0 or bound > 1.03 * scored[0][0]):
            break
        budget -= 2 * problem.num_chunks * len(problem.rows.tokens)
        scored.append((_score(problem, counts), (problem, counts)))
        scored.sort(key=lambda entry: entry[0])
    return [candidate for _, candidate in scored[:NUM_FINALISTS]]


def _fitter(problems: list[Problem], request: Request) -> Callable[[Problem], tuple[int, ...]]:
    """Gives a problem's partition if it fits, and else none: at once, where shorter rows do not."""
    shorter: dict[Problem, Problem | None] = {}
    longest: dict[tuple[Schedule, bool, bool], Problem] = {}
    for problem in sorted(problems, key=lambda each: each.rows.largest):
        kind = problem.schedule, problem.rows.graphs, problem.rows.most_keys > 0
        shorter[problem], longest[kind] = longest.get(kind), problem

    @cache
    def fitting(problem: Problem) -> tuple[int, ...]:
        if (leaner := shorter[problem]) and not fitting(leaner):
            return ()
        return counts if problem.fits(counts := _partition(problem, request)) else ()

    return fitting


def _score(problem: Problem, counts: tuple[int, ...]) -> float:
    """The step's time. Among layouts within a percent of each other, the leaner one wins."""
    loads = problem.loads(counts)
    fullest = max(
        load.peak_bytes / min(card.memory_bytes for card in cards)
        for load, cards in zip(loads, problem.cards, strict=True)
    )
    offloaded = problem.rows.num_replicas * sum(load.num_offloaded for load in loads)
    price = 0.01 * any(load.host_bytes for load in loads)
    price += OFFLOAD_PRICE * offloaded / problem.num_layers
    return problem.step_seconds(counts) * (1 + 0.01 * fullest + price)


def _ideal_seconds(problem: Problem) -> float:
    """The step if layers could be cut anywhere, nothing were recomputed, and no stage waited."""
    rates = [1 / problem.layer_seconds(stage) for stage in range(problem.num_stages)]
    head = problem.head_seconds() * rates[problem.schedule.placement[-1]]
    return (problem.num_layers + head) / sum(rates)


def _partition(problem: Problem, request: Request) -> tuple[int, ...]:
    if isinstance(request.partition, tuple):
        return request.partition
    return tuple((search_start if request.partition is search else request.partition)(problem))


def _problems(
    workload: Workload, profile: Profile, request: Request, leanest_only: bool
) -> Iterator[Problem]:
    packed: dict[int, list[Rows]] = {}
    settings = request.micro_batch_tokens, request.cuda_graphs, leanest_only
    for schedule in request.schedules(profile.cards):
        replicas = len(profile.cards) // schedule.num_stages
        if replicas not in packed:
            packed[replicas] = list(packings(workload, profile, replicas, *settings))
        for rows in packed[replicas]:
            yield Problem(workload, profile, schedule, rows, request.recompute, request.allowance)

"""What to change when a plan does not fit, leaves its cards idle, or could be faster."""

from bisect import bisect_left
from dataclasses import replace
from math import ceil, inf

from . import catalogue
from .catalogue import GIB
from .offload import Allowance
from .planner import Plan, closest_fit, replay
from .profiles import Profile
from .request import Request
from .schedules import CHUNKS_PER_STAGE
from .workload import OPTIMIZER_BYTES, Workload

NF4_BYTES_PER_WEIGHT = 0.516
MOST_CARDS = 16
GOOD_SHARE = 0.9
"""The share of a step that a well-filled pipeline's stages are busy."""


def why_not_fit(plan: Plan, workload: Workload, profile: Profile, request: Request) -> str:
    """The shortfall, and each single change that would mend it."""
    model, cards, recompute = workload.model, profile.cards, request.recompute

    def fits(w: Workload = workload, p: Profile = profile, r: Request = request) -> bool:
        problem, counts = closest_fit(w, p, r)
        return problem.fits(counts)

    def cut(length: int) -> Workload:
        length *= 1 + workload.paired
        heaviest = tuple(min(each, length) for each in workload.heaviest)
        shortest = min(workload.shortest, length)
        return replace(
            workload, heaviest=heaviest, longest=length, shortest=shortest, prefixes=None
        )

    cures = []
    free = Request(allowance=Allowance(request.allowance.most))
    if request != free and fits(r=free):
        cures.append("the layout options and micro_batch_tokens left at auto")
    offloading = replace(request, allowance=Allowance()).on_cards(cards)
    if not request.allowance.most and offloading != request and fits(r=offloading):
        cures.append("offload auto")
    nf4_bytes = ceil((model.layer_weights + model.idle_weights) * NF4_BYTES_PER_WEIGHT)
    nf4 = replace(model, quantization="nf4", layer_bytes=nf4_bytes)
    if model.layer_bytes > 1.1 * nf4.layer_bytes and fits(replace(workload, model=nf4)):
        cures.append("quantization nf4")
    halves = (2**power for power in range((workload.longest_sequence - 1).bit_length() - 1, 5, -1))
    if length := next((length for length in halves if fits(cut(length))), None):
        cures.append(f"max_length {length}")
    lean = replace(model, optimizer_bytes=OPTIMIZER_BYTES["adamw_8bit"])
    if model.optimizer_bytes > lean.optimizer_bytes and fits(replace(workload, model=lean)):
        cures.append("optim adamw_8bit")
    for divisor, words in ((2, "half"), (4, "a quarter of")):
        smaller = replace(model, adapter_weights=model.adapter_weights // divisor)
        if fits(replace(workload, model=smaller)):
            cures.append(f"{words} the lora_r")
            break
    for count in range(len(cards) + 1, MOST_CARDS + 1):
        more = replace(profile, cards=cards + cards[-1:] * (count - len(cards)))
        if fits(p=more, r=replace(free, num_stages=count, schedule="1f1b", recompute=recompute)):
            cures.append(f"{count} cards")
            break
    sizes = range(1, 1 + ceil(max(1.1 * (x.peak_bytes + x.host_bytes) for x in plan.loads) / GIB))
    place = bisect_left(
        sizes, True, key=lambda n: fits(p=profile.with_memory([n * GIB] * len(cards)))
    )
    if place < len(sizes):
        cures.append(f"{sizes[place]} GiB on each card")

    stage, load = max(enumerate(plan.loads), key=lambda entry: entry[1].excess_bytes)
    lack = (
        f"{load.peak_bytes / GIB:.2f} GiB on stage {stage}, which has "
        f"{(load.peak_bytes - load.excess_bytes) / GIB:.2f}"
    )
    if not load.excess_bytes:
        lack = f"{plan.host_bytes / GIB:.1f} GiB of host memory to offload into"
        cures.append(f"{ceil(plan.host_excess_bytes / GIB)} GiB more of host memory")
    would = f" Any one of these would fit: {'; '.join(cures)}." if cures else ""
    return f"No layout fits: the closest needs {lack}.{would}"


def offload_price(plan: Plan, workload: Workload, profile: Profile, recompute: str) -> float:
    """The share of the step that is spent waiting for host memory."""
    if not plan.host_bytes:
        return 0.0
    cards = (
        replace(card, timings=replace(card.timings, host_bytes_per_second=inf))
        for card in profile.cards
    )
    free = replay(plan, workload, replace(profile, cards=tuple(cards)), recompute)
    return max(0.0, 1 - free / plan.step_seconds)


def eight_bit_gains(
    plan: Plan, workload: Workload, profile: Profile, recompute: str
) -> dict[str, float]:
    """By the catalogue, the speed-up from each 8-bit `matmul` that all the cards have."""
    names = [card.name for card in profile.cards]
    if workload.model.matmul != "exact" or not all(
        card.fast and card.name in catalogue.CARDS for card in profile.cards
    ):
        return {}

    def seconds(matmul: str) -> float:
        changed = replace(workload, model=replace(workload.model, matmul=matmul))
        timed = profile.with_timings(catalogue.estimate(names, changed))
        return replay(plan, changed, timed, recompute)

    oldest, exact = min(catalogue.CARDS[name].capability for name in names), seconds("exact")
    offered = (m for m in ("int8", "fp8") if oldest >= catalogue.LEAST_CAPABILITY[m])
    return {matmul: exact / seconds(matmul) for matmul in offered}


def why_idle(plan: Plan, workload: Workload) -> str | None:
    """Says so if the step has too few micro-batches to keep the stages or replicas busy."""
    name, depth, rows = plan.schedule.name, plan.schedule.num_stages, plan.num_micro_batches
    batch_size = len(workload.lengths)
    fill = (depth - 1) / CHUNKS_PER_STAGE[name]
    wanted = max(1, ceil(round(fill * GOOD_SHARE / (1 - GOOD_SHARE), 6)))
    if name == "naive" or (rows >= wanted and batch_size >= plan.num_replicas):
        return None
    enough = max(ceil(batch_size * wanted / rows), wanted * plan.num_replicas)
    return (
        f"The batch is too small to fill the pipeline: with {rows} micro-batches a step, the cards "
        f"are busy at most {rows / (rows + fill) * min(1, batch_size / plan.num_replicas):.0%} of "
        f"the time. batch_size {enough} would make that {GOOD_SHARE:.0%}."
    )

"""Partitioners, the search over layouts, and its advice."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import UserError
from engine.planning import catalogue, partitioners
from engine.planning.advice import why_idle, why_not_fit
from engine.planning.offload import Allowance, Level, spread
from engine.planning.planner import make_plan
from engine.planning.profiles import read_profile
from engine.planning.request import Request
from engine.planning.schedules import CHUNKS_PER_STAGE, Schedule
from engine.planning.workload import Workload

from .plans import GIB, job, llama, problem

LLAMA_70B = llama(80, 8192, 28672)
RESIDENT = Request(allowance=Allowance(Level.NONE))


@st.composite
def problems(draw, levels=(Level.NONE, Level.EMBEDDING)):
    """A few layers on unequal cards, whose memory is anywhere from far too small to ample."""
    name = draw(st.sampled_from(list(CHUNKS_PER_STAGE)))
    depth = draw(st.integers(1, 4 // CHUNKS_PER_STAGE[name]))
    each = {"min_size": depth, "max_size": depth}
    cards = draw(st.lists(st.sampled_from(["rtx3060", "rtx3090", "rtx4090", "v100"]), **each))
    gib = draw(st.lists(st.floats(1.5, 7), **each))
    model = llama(draw(st.integers(1, 8)), vocabulary=draw(st.sampled_from([32000, 128256])))
    return problem(
        *job(model, ",".join(cards), draw(st.integers(1, 9)), gib=gib),
        Schedule.over(name, tuple(range(depth))),
        draw(st.sampled_from(["auto", "none", "full"])),
        draw(st.sampled_from(levels)),
    )


def every_partition(case):
    counts = product(range(case.num_layers + 1), repeat=case.num_chunks)
    return [each for each in counts if sum(each) == case.num_layers]


@settings(max_examples=500)
@given(problems())
def test_minmax_equals_brute_force(case):
    def busiest(counts):
        return max(load.seconds for load in case.loads(counts))

    fitting = list(filter(case.fits, every_partition(case)))
    found = partitioners.minmax(case)
    assert case.fits(found) == bool(fitting)
    if fitting:
        assert busiest(found) == pytest.approx(min(map(busiest, fitting)))


@given(problems(list(Level)), st.sampled_from(list(partitioners.BUILT_IN.values())))
def test_every_layer_is_placed_once(case, partitioner):
    assert tuple(partitioner(case)) in every_partition(case)


@given(problems(list(Level)))
def test_search_never_loses_to_its_start_and_its_bound_holds(case):
    start, found = partitioners.search_start(case), partitioners.search(case)
    assert case.fits(found) == case.fits(start)
    assert case.least_seconds(found) * (1 - 1e-9) <= case.step_seconds(found)
    assert case.step_seconds(found) <= case.step_seconds(start)


def test_a_rank_that_is_faster_alone_gains_as_far_as_the_other_waits():
    workload, profile = job(llama(8, vocabulary=2048), "2xa100", 64)
    cards = [replace(card, timings=replace(card.timings, alone=0.8)) for card in profile.cards]

    def ratio(name, counts):
        usual, eased = (
            problem(workload, each, Schedule.over(name, (0, 1))).step_seconds(counts)
            for each in (profile, replace(profile, cards=tuple(cards)))
        )
        return eased / usual

    found = ratio("naive", (4, 4)), ratio("1f1b", (6, 2)), ratio("1f1b", (4, 4))
    assert found == pytest.approx((0.8, 0.8 + 0.2 / 3, 1), abs=0.01)
    naive = problem(workload, replace(profile, cards=tuple(cards)), Schedule.over("naive", (0, 1)))
    end = max(span.end for span in naive.simulate((4, 4)))
    assert end == pytest.approx(naive.step_seconds((4, 4)), rel=0.01)


def test_the_head_counts_as_layers():
    case = problem(*job(llama(), "2xh100", length=4096), Schedule.over("1f1b", (0, 1)))
    assert partitioners.uniform(case) == [16, 16]
    assert partitioners.by_time(case) == [17, 15]


def test_a_faster_card_takes_more_layers():
    plan = make_plan(*job(llama(), "rtx4090,rtx3090"), Request(2, "1f1b"))
    assert plan.chunks[0].num_layers > 2 * plan.chunks[1].num_layers


def test_layers_are_recomputed_only_where_memory_forces_it():
    def recomputed(gib):
        request = Request(2, "1f1b", (16, 16), micro_batch_tokens=2048)
        plan = make_plan(*job(llama(), "2xrtx3090", gib=[gib, gib]), request)
        assert all(load.peak_bytes <= gib * GIB for load in plan.loads)
        return [chunk.num_recomputed for chunk in plan.chunks]

    assert recomputed(24) == [0, 0]
    first, last = recomputed(8)
    assert last < first < 16  # the first stage holds two micro-batches


def test_cuda_graphs_are_used_where_the_host_would_lag_and_they_fit():
    def plan(card, tokens, gib=None):
        request = replace(RESIDENT, micro_batch_tokens=tokens, recompute="full")
        return make_plan(*job(llama(), card, length=512, gib=gib and [gib]), request)

    roomy = plan("h100", 512)
    assert roomy.cuda_graphs
    assert not plan("h100", 8192).cuda_graphs
    assert not plan("rtx3060", 512).cuda_graphs
    tight = plan("h100", 512, roomy.loads[0].peak_bytes / GIB - 0.1)
    assert tight.fits
    assert not tight.cuda_graphs
    assert tight.step_seconds > 2 * roomy.step_seconds


def test_a_model_that_fits_one_card_is_replicated_and_a_big_one_is_cut():
    assert make_plan(*job(llama(), "2xa100"), Request()).num_replicas == 2
    plan = make_plan(*job(LLAMA_70B, "8xrtx3090", 32), Request())
    assert plan.fits
    assert plan.schedule.num_stages >= 4
    assert plan.schedule.num_stages * plan.num_replicas == 8


@pytest.mark.parametrize("gpus", ["2xrtx3060", "rtx4090,rtx3060", "4xv100"])
def test_no_fixed_choice_beats_the_search(gpus):
    workload, profile = job(llama(), gpus)
    best = make_plan(workload, profile, Request()).step_seconds
    for name, tokens, depth in product(CHUNKS_PER_STAGE, (2048, 4096), {2, len(profile.cards)}):
        plan = make_plan(workload, profile, Request(depth, name, micro_batch_tokens=tokens))
        assert not plan.fits or best <= 1.02 * plan.step_seconds


def test_each_cure_for_a_plan_that_does_not_fit_works():
    workload, profile = job(LLAMA_70B, "2xrtx3060")
    plan = make_plan(workload, profile, RESIDENT)
    advice = why_not_fit(plan, workload, profile, RESIDENT)
    assert not plan.fits
    count, gib = (int(re.search(rf"(\d+) {unit}", advice)[1]) for unit in ("cards", "GiB on each"))
    assert make_plan(*job(LLAMA_70B, f"{count}xrtx3060"), RESIDENT).fits
    assert make_plan(*job(LLAMA_70B, "2xrtx3060", gib=[gib] * 2), RESIDENT).fits
    assert not make_plan(*job(LLAMA_70B, "2xrtx3060", gib=[gib - 1] * 2), RESIDENT).fits
    assert "offload auto" in advice
    assert make_plan(workload, profile, Request()).fits


def test_a_shrinking_card_offloads_in_order_of_cost():
    seen = []
    for tenths in [160, *range(90, 38, -1)]:
        plan = make_plan(
            *job(llama(), "rtx3090", gib=[tenths / 10]), Request(micro_batch_tokens=2048)
        )
        assert plan.fits
        seen.append(plan.chunks[0].offload)
    kinds = list(dict.fromkeys(sum(map(bool, offload)) for offload in seen))
    assert kinds == [0, 1, 2, 3, 4]
    assert all(all(offload[: sum(map(bool, offload))]) for offload in seen)
    assert [each.num_layers for each in seen] == sorted(each.num_layers for each in seen)


def test_offloaded_layers_are_spread_and_no_card_is_left_half_empty():
    plan = make_plan(*job(LLAMA_70B, "rtx3090,rtx3060"), Request(2, "1f1b"))
    assert all(
        load.peak_bytes > 0.9 * gib * GIB
        for load, gib in zip(plan.loads, (23.6, 11.6), strict=True)
    )
    assert spread(range(8, 16), 4, frozenset()) == [9, 11, 13, 15]
    assert spread(range(8, 16), 3, frozenset({2, 8})) == [8, 10, 14]


def test_a_host_without_the_room_is_told_how_much_more_it_needs():
    workload, profile = job(LLAMA_70B, "rtx3090")
    small = profile.with_memory([None], 8 * GIB)
    plan = make_plan(workload, small, Request())
    assert not plan.fits
    more = re.search(r"(\d+) GiB more of host", why_not_fit(plan, workload, small, Request()))
    assert make_plan(
        workload, profile.with_memory([None], (8 + int(more[1])) * GIB), Request()
    ).fits


def test_a_small_batch_is_told_the_size_that_fills_the_pipeline():
    def advice(batch_size):
        workload, profile = job(llama(), "4xrtx3090", batch_size)
        return why_idle(make_plan(workload, profile, Request(4, "1f1b")), workload)

    assert advice(int(re.search(r"batch_size (\d+)", advice(4))[1])) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [("35,40", "such as 35,5"), ("10,10", "adds up to 20"), ("no.such:thing", "cannot import")],
)
def test_a_wrong_partition_shows_the_right_spelling(text, message):
    with pytest.raises(UserError, match=message):
        partitioners.read_partition(text, 40)


def test_a_partitioner_that_loses_layers_is_refused(monkeypatch):
    monkeypatch.setattr(partitioners, "careless", lambda problem: [1, 1], raising=False)
    careless = partitioners.read_partition("engine.planning.partitioners:careless", 32)
    with pytest.raises(UserError, match="2 whole numbers that add up to 32"):
        make_plan(*job(llama(), "2xh100"), Request(2, "1f1b", careless))


def test_a_saved_profile_reads_back_and_suits_only_its_own_layers(tmp_path):
    _, profile = job(llama(), "rtx4090,rtx3060")
    (tmp_path / "profile.json").write_text(profile.to_json())
    saved = read_profile(tmp_path / "profile.json")
    assert saved == profile
    assert saved.for_model(llama(64)).model.num_layers == 64
    with pytest.raises(UserError, match="quantization nf4"):
        saved.for_model(replace(profile.model, quantization="int8"))


def test_a_profile_of_format_1_still_opens():
    saved = read_profile(Path(__file__).with_name("fixtures") / "profile-1.json")
    assert (saved.model.num_layers, len(saved.cards), saved.measured) == (30, 2, True)
    assert make_plan(Workload.of_full_rows(saved.model, 8, 256), saved, Request()).fits


def test_a_profile_of_one_card_gains_a_link_and_nccl_on_several():
    _, alone = job(llama(), "rtx3090")
    alone = replace(alone, link=replace(alone.link, bytes_per_second=1e12))
    assert catalogue.on_cards(alone, ["rtx3090"] * 2) == job(llama(), "2xrtx3090")[1]


def test_cards_are_found_by_the_names_that_people_and_drivers_use():
    assert catalogue.card_names("2x RTX 3090, t4") == ["rtx3090", "rtx3090", "t4"]
    assert catalogue.short_name("NVIDIA GeForce RTX 3090 Ti") == "rtx3090ti"
    assert catalogue.short_name("NVIDIA H100 80GB HBM3") == "h100"
    assert catalogue.short_name("Tesla V100-SXM2-32GB") == "v100-32gb"
    assert catalogue.short_name("NVIDIA A100-SXM4-40GB") == "a100-40gb"
    with pytest.raises(UserError, match="Did you mean rtx3090"):
        catalogue.find("rtx309")

"""Signals, lost ranks, stalls and bad links: each ends in one message, with no process left."""

import gc
import ipaddress
import os
import signal
import subprocess
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations

import psutil
import pytest
import torch
from hypothesis import given as drawn
from hypothesis import strategies as st

from benchmarks import ranks
from benchmarks.ranks import flags, metrics
from engine.runtime import links
from engine.runtime.pulse import whereabouts
from engine.storage.checkpoints import checkpoints_in

from . import faults, oracle
from .running import ended, running
from .test_commands import deepspeed, launch, program, started


@pytest.fixture
def given(options, tmp_path):
    return options | {"output_dir": tmp_path / "run", "partition": "3,2", "max_steps": 4}


@pytest.fixture
def endless(given):
    return given | {"max_steps": 10**6, "learning_rate": 0}


def saved_steps(given):
    return [step for step, _ in checkpoints_in(given["output_dir"])]


@pytest.mark.parametrize(("name", "rank"), [("SIGINT", 0), ("SIGTERM", 1), ("SIGHUP", 0)])
def test_a_signal_abandons_the_step_and_saves_the_one_before(given, tmp_path, name, rank):
    with running(2, given, tmp_path, faults.slow_third_step) as run:
        run.until("in step 3")
        os.kill(run.ranks[rank].pid, number := getattr(signal, name))
        assert run.statuses() == [128 + number] * 2
    assert run.error() == f"stopped by {name}. The same command goes on from step 2.\n"
    assert saved_steps(given) == [2]
    ended(2, given, tmp_path)
    oracle.assert_matches(given)


def test_ranks_that_are_stopped_in_full_flight_agree_on_the_step(endless, tmp_path):
    with running(4, endless | {"save_steps": 2}, tmp_path) as run:
        run.until("step 3/")
        os.kill(run.ranks[3].pid, signal.SIGTERM)
        assert run.statuses() == [143] * 4
    assert saved_steps(endless)[0] == metrics(endless["output_dir"])[-1]["step"]


def test_under_nohup_a_closed_terminal_changes_nothing(endless, tmp_path):
    with running(
        2, endless, tmp_path, partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    ) as run:
        run.until("step 1/")
        for rank in run.ranks:
            os.kill(rank.pid, signal.SIGHUP)
        time.sleep(1)
        run.until(f"step {len(metrics(endless['output_dir'])) + 5}/")


def listening(processes):
    found = [c for process in processes for c in process.net_connections("inet")]
    return [c.laddr.ip for c in found if c.status == psutil.CONN_LISTEN or c.type != 1]


def assert_only_loopback(processes):
    addresses = list(map(ipaddress.ip_address, listening(processes)))
    assert addresses
    assert all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses), addresses


def test_a_default_run_listens_on_loopback_and_ends_with_its_launcher(endless):
    """DeepSpeed's first process passes no signal on."""
    with started(*deepspeed(), *flags(endless)) as top:
        for line in top.stdout:
            if line.startswith("step 2/"):
                break
        below = top.children(recursive=True)
        assert_only_loopback([top, *below])
        top.terminate()
        _, errors = top.communicate(timeout=30)  # the ranks hold its pipes until they end
    assert not psutil.wait_procs(below, 30)[1]
    assert errors.count("error: stopped, because the launcher has ended. The same command") == 1
    assert saved_steps(endless) == [metrics(endless["output_dir"])[-1]["step"]]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("name", "words"), [("SIGKILL", "was killed"), ("SIGSTOP", "has stopped")])
def test_a_lost_rank_is_named_and_no_process_is_left(endless, tmp_path, rank, name, words):
    with running(2, endless | {"stall_seconds": 2}, tmp_path) as run:
        run.until("step 2/")
        os.kill(run.ranks[rank].pid, getattr(signal, name))
        statuses = run.statuses()
    assert (statuses[rank], statuses[1 - rank]) == (-9, 1)
    assert run.error().startswith(f"rank {rank} {words}")
    assert "Traceback" not in run.text


@pytest.mark.parametrize("fault", [faults.crash_in_third_step, faults.crash_after_a_skipped_step])
def test_a_crash_is_shown_once_and_the_last_good_step_is_saved(given, tmp_path, fault):
    run = ended(2, given, tmp_path, fault, status=1)
    assert run.error().startswith("rank 1 failed: Traceback")
    assert run.text.count("ZeroDivisionError") == 1
    assert saved_steps(given) == [2]


def test_a_stall_names_each_ranks_instruction_and_stack(given, tmp_path):
    run = ended(2, given | {"stall_seconds": 2}, tmp_path, faults.link_stalls_in_third_step, 1)
    assert run.error().startswith("no rank has moved for 2 s")
    assert "rank 1: waiting for the input of micro-batch 0 forward in chunk 1\n" in run.error()
    assert "runtime/transfers.py" in run.error()
    assert saved_steps(given) == [2]


def test_slow_work_raises_no_false_alarm(given, tmp_path):
    ended(2, given | {"stall_seconds": 1, "save_steps": 1}, tmp_path, faults.slow_everywhere)
    oracle.assert_matches(given)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (faults.damaged_link, "ranks 0 and 2 arrive damaged"),
        (faults.stalled_link, "ranks 0 and 1 stall for 1 s"),
    ],
)
def test_a_link_that_stays_bad_is_named(given, tmp_path, monkeypatch, fault, words):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    run = ended(3, given | {"partition": "2,2,1", "stall_seconds": 1}, tmp_path, fault, status=2)
    assert run.text.startswith("error: Copies between ranks")
    assert words in run.text


def test_a_run_goes_on_without_peer_copies_that_stall(given):
    command = ["-m", "tests.faults", "stalled_peer_copies", "train", *flags(given)]
    both = ranks.start(2, [*command, "--stall_seconds=3"], False, stdout=subprocess.PIPE, text=True)
    assert ranks.wait(both) == [0, 0]
    assert "Direct copies between ranks 0 and 1 stall for 3 s, so" in both[0].stdout.read()
    oracle.assert_matches(given)


@drawn(st.integers(1, 8), st.integers(1, 3))
def test_the_check_meets_every_local_pair_and_every_neighbour(width, num_machines):
    machines = [rank // width * width for rank in range(width * num_machines)]
    rounds = links._rounds(machines)
    pairs = [pair for each in rounds for pair in each]
    assert len(pairs) == len(set(pairs))
    for a, b in combinations(range(len(machines)), 2):
        assert (a, b) in pairs or not (machines[a] == machines[b] or b == a + 1)
    assert all(len({rank for pair in each for rank in pair}) == 2 * len(each) for each in rounds)


def test_doctor_reports_cards_links_versions_and_disk():
    text = launch(program("stagetune"), "doctor", "--num_gpus", 2).out
    for words in ("deepspeed 0.20", "GiB free at runs", "rank 1: the CPU", "ranks 0 and 1: intact"):
        assert text.count(words) == 1


def test_every_rank_exits_with_2_after_a_mistake(given, tmp_path):
    run = ended(2, given | {"max_memory": 24}, tmp_path, status=2)
    assert "write 24GiB" in run.error()


def test_no_access_token_is_written(given, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_madeUpForThisTest")
    ended(1, given | {"partition": "auto"}, tmp_path)
    assert not any(b"hf_madeUp" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_looking_at_the_stack_keeps_no_tensor_alive():
    """The collector may not come round before a card is full."""

    def compute():
        tensor = torch.ones(1)
        with ThreadPoolExecutor() as pulse:
            assert "in compute" in pulse.submit(whereabouts).result()[0]
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert compute()() is None
    finally:
        gc.enable()

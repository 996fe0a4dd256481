"""Sends known patterns over the links between ranks, with a deadline, and times them."""

import os
import statistics
import sys
import threading
import time
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UserError, first_line
from ..planning.profiles import Link
from .meter import Meter
from .world import ATTEMPT, World

SMALL_BYTES, LARGE_BYTES = 2**10, 2**23
NUM_TRIPS = 5
MOST_SECONDS = 30
"""The deadline for one pair, unless the run's patience is shorter."""
NO_PEER_COPIES = "NCCL_P2P_DISABLE"

Pair = tuple[int, int]


class Checked(NamedTuple):
    links: dict[Pair, Link]
    notice: str | None
    """What the user should be told, if peer-to-peer copies had to be given up."""

    def slowest(self) -> Link:
        """Among neighbouring ranks, between which a pipeline runs."""
        near = [link for (a, b), link in self.links.items() if b == a + 1] or [Link(1e12, 0)]
        return Link(min(x.bytes_per_second for x in near), max(x.latency_seconds for x in near))


def check_links(world: World) -> Checked:
    """If a link fails, every rank starts again without peer-to-peer copies, and else gives up."""
    links: dict[Pair, Any] = {}
    deadline = min(MOST_SECONDS, world.sentinel.patience)
    for pairs in _rounds(world.gather(world.machine)):
        own = next((pair for pair in pairs if world.rank in pair), None)
        # One for each round: ranks would close several pairs' links in orders that can deadlock.
        group = dist.new_group()
        outcomes = world.gather((own, own and _within(deadline, world, own, group)))
        for pair, outcome in outcomes:
            if isinstance(outcome, str):
                _fall_back(f"copies between ranks {pair[0]} and {pair[1]} {outcome}")  # type: ignore[index]
        links |= {pair: outcome for pair, outcome in outcomes if pair}
        dist.destroy_process_group(group)  # the pair's buffers would otherwise stay on the cards
    fault = os.environ.get(ATTEMPT)
    return Checked(
        dict(sorted(links.items())),
        fault
        and f"Direct {fault}, so they go through host memory. To skip that discovery, set "
        f"{NO_PEER_COPIES}=1.",
    )


def _rounds(machines: list[int]) -> list[list[Pair]]:
    """Each pair on a machine, and each rank's way to the next one; no rank twice in a round."""
    rounds: list[list[Pair]] = []
    for a, b in combinations(range(len(machines)), 2):
        if machines[a] == machines[b] or b - a in (1, machines.count(0)):
            free = (each for each in rounds if not any({a, b} & set(pair) for pair in each))
            if (chosen := next(free, None)) is None:
                rounds.append(chosen := [])
            chosen.append((a, b))
    return rounds


def _within(seconds: float, world: World, pair: Pair, group: Any) -> Link | str:
    """The link, or what is wrong with it. A stalled thread is left behind."""
    outcome: list[Link | str] = [f"stall for {seconds:g} s"]

    def attempt() -> None:
        try:
            if world.device.type == "cuda":
                torch.cuda.set_device(world.device)
            outcome[0] = _exchange(world, pair, group)
        except RuntimeError as error:
            outcome[0] = f"fail ({first_line(error)})"

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    return outcome[0]


def _exchange(world: World, pair: Pair, group: Any) -> Link | str:
    meter, leads = Meter(world.device), world.rank == pair[0]
    peer, seconds, is_intact = pair[leads], [], True
    for size in (SMALL_BYTES, LARGE_BYTES):
        trips = []
        for trip in range(NUM_TRIPS):
            sent, expected = (_pattern(size, r, trip, world.device) for r in (world.rank, peer))
            received, start = torch.zeros_like(sent), meter.mark()
            for transfer, tensor in [(dist.send, sent), (dist.recv, received)][
                :: 1 if leads else -1
            ]:
                transfer(tensor, peer, group)
            trips.append(meter.seconds(start, meter.mark()) / 2)
            is_intact &= received.equal(expected)
        seconds.append(statistics.median(trips))
    latency, bulk = seconds
    return Link(LARGE_BYTES / max(bulk - latency, 1e-5), latency) if is_intact else "arrive damaged"


def _pattern(size: int, sender: int, trip: int, device: torch.device) -> Tensor:
    """No two words are alike, nor two messages, so zeros and stale or shifted data all show."""
    words = torch.arange(size // 4, dtype=torch.int32, device=device)
    return words * 0x2C1B3C6D + (sender * NUM_TRIPS + trip + 1)


def _fall_back(fault: str) -> None:
    """NCCL reads its settings once, and a stalled kernel lasts as long as its process."""
    if os.environ.get(NO_PEER_COPIES) == "1":
        raise UserError(
            f"{fault[0].upper()}{fault[1:]}, even with peer-to-peer copies off. Check those cards' "
            "slots and risers, or between machines, the network."
        )
    sys.stdout.flush()
    time.sleep(1)  # the other ranks may not have read the verdict yet
    os.execve(sys.executable, sys.orig_argv, os.environ | {NO_PEER_COPIES: "1", ATTEMPT: fault})

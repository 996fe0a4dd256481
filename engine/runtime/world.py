"""This process among the ranks: its device, and how they agree on things."""

import ctypes
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from ..errors import UserError
from .sentinel import Sentinel

T = TypeVar("T")

PATIENCE = timedelta(hours=24)
"""How long a rank waits for one that downloads, tokenises or loads. A dead one is seen at once."""
STEP_PATIENCE = timedelta(minutes=30)
"""How long a transfer may take, should the sentinel be unable to run."""
ATTEMPT = "STAGETUNE_LINK_FAULT"
"""Set, to the reason, in a rank that has started itself again."""


def check_build(capability: tuple[int, int], architectures: list[str]) -> None:
    """Refuses a card that is older than all that torch was built for, such as sm_75."""
    built = [int(found[1]) for name in architectures if (found := re.match(r"sm_(\d+)", name))]
    if 10 * capability[0] + capability[1] < min(built, default=0):
        raise UserError(
            "This build of torch has no kernels for a card of compute capability "
            f"{capability[0]}.{capability[1]}. The CUDA 12.6 build has: pip install "
            "--force-reinstall torch==2.13.0 --index-url https://download.pytorch.org/whl/cu126"
        )


def _keep_freed_memory() -> None:
    """As torch does on a GPU. glibc would return each large tensor's pages, to fault in again."""
    trim_threshold, most_mappings = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(most_mappings, 0)


def _interface_towards(host: str) -> str | None:
    """The network interface on the way to an IPv4 host."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # this looks up the route, and sends nothing
        except OSError:
            return None
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, each in interfaces if own in (a.address for a in each)), None)


class World:
    """Joins the ranks that a launcher started, or stands alone if there was none."""

    def __init__(self, sentinel: Sentinel) -> None:
        self.sentinel = sentinel
        self.rank = int(os.environ.setdefault("RANK", "0"))
        self.size = int(os.environ.setdefault("WORLD_SIZE", "1"))
        self.local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
        self.local_size = int(
            os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or self.size
        )
        has_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", self.local_rank) if has_gpu else torch.device("cpu")
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // self.local_size))
        if not has_gpu:
            _keep_freed_memory()

        one_machine = self.local_size == self.size
        self.machine = 0 if one_machine else self.rank - self.local_rank
        """The first rank on this machine."""
        if one_machine:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        elif interface := _interface_towards(os.environ["MASTER_ADDR"]):
            # gloo would go by this machine's name, which on Debian and Ubuntu means loopback.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # With no device named here, NCCL opens a communicator, with a stream of its own, for each
        # pair of ranks when they first use it. Groups that nothing uses take no GPU memory.
        dist.init_process_group(
            "nccl" if has_gpu else "gloo",
            store=self._store(one_machine),
            rank=self.rank,
            world_size=self.size,
            timeout=STEP_PATIENCE,
        )
        self._control = dist.new_group(backend="gloo", timeout=PATIENCE)

    def start(self, stall_seconds: float) -> None:
        """Takes the device."""
        self.sentinel.patience = stall_seconds
        with self.agreeing():
            if self.device.type == "cuda":
                if self.local_rank >= (count := torch.cuda.device_count()):
                    raise UserError(f"num_gpus is {self.local_size}, but {count} GPUs are visible.")
                torch.cuda.set_device(self.device)
                check_build(torch.cuda.get_device_capability(), torch.cuda.get_arch_list())

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._control)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values: list[Any] = [None] * self.size * (self.rank == 0)
        dist.gather_object(value, values or None, 0, self._control)
        return values

    def share(self, value: T | None) -> T:
        """Rank 0's value."""
        box: list[Any] = [value]
        dist.broadcast_object_list(box, 0, self._control)
        return box[0]

    def scatter(self, values: list[T]) -> T:
        """This rank's one of rank 0's values."""
        box: list[Any] = [None]
        dist.scatter_object_list(box, values if self.rank == 0 else None, 0, self._control)
        return box[0]

    def barrier(self) -> None:
        dist.barrier(self._control)

    @contextmanager
    def agreeing(self) -> Iterator[None]:
        """If the block meets a user's mistake on any rank, it is raised on all of them.

        The block must not wait for other ranks after a point where it may fail.
        """
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        if first := next(filter(None, self.gather(message)), None):
            raise UserError(first)

    def free_bytes(self) -> int:
        """The memory that this rank's tensors could take now."""
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        return int(psutil.virtual_memory().available) // self.local_size

    def limit_memory(self, num_bytes: int | None) -> None:
        if self.device.type == "cuda":
            total = torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, max(0, num_bytes or total) / total))

    def _store(self, one_machine: bool) -> dist.Store:
        """Where the ranks meet. The sentinel gets a connection of its own."""
        if self.size == 1:
            store: dist.Store = dist.HashStore()
            self.sentinel.connect(store, 1, range(1))
            return store
        host = "127.0.0.1" if one_machine else os.environ["MASTER_ADDR"]
        port, listener = int(os.environ["MASTER_PORT"]), None
        serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if serves:
            try:  # torch's own socket would listen on every interface, even for one machine
                listener = socket.create_server((host * one_machine, port)).detach()
            except OSError as error:
                raise UserError(
                    f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. If another "
                    "run has it, give the launcher a different --master_port."
                ) from None
        # torchrun's store outlives ranks that start again.
        prefix = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{ATTEMPT in os.environ}"
        first = dist.TCPStore(
            host, port, self.size, serves, STEP_PATIENCE, master_listen_fd=listener
        )
        second = dist.TCPStore(host, port, timeout=STEP_PATIENCE)
        local = range(self.machine, self.machine + self.local_size)
        self.sentinel.connect(dist.PrefixStore(prefix, second), self.size, local)
        return dist.PrefixStore(prefix, first)

"""`doctor`: checks the links, and reports the cards, the versions and the disks."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from ..config import LaunchOptions, Options, cache_folder
from ..disk import free_bytes
from ..kernels.support import has_kernels
from ..planning.catalogue import GIB
from ..reporting.progress import open_console
from ..runtime.links import check_links
from ..runtime.world import World
from .arguments import parse_for_rank

PACKAGES = ("stagetune", "torch", "triton", "deepspeed", "transformers", "peft", "bitsandbytes")


def run(arguments: Sequence[str], world: World) -> None:
    console = open_console(quiet=world.rank != 0)
    with world.agreeing():
        options = Options(**parse_for_rank(LaunchOptions, arguments, "doctor", world.size))
    versions = [f"Python {platform.python_version()}", f"CUDA {torch.version.cuda or 'absent'}"]
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    console.print(f"Versions\n  {', '.join(versions)}\nDisk and memory")
    for label, path in (
        ("runs", Path(options.output_dir or "runs").expanduser()),
        ("models", Path(HF_HUB_CACHE)),
        ("cache", cache_folder()),
    ):
        console.print(f"  {label}: {free_bytes(path) / GIB:.1f} GiB free at {path}")
    console.print(f"  host memory: {psutil.virtual_memory().available / GIB:.1f} GiB free\nCards")
    world.start(options.stall_seconds)
    for rank, card in enumerate(world.gather(_card(world))):
        console.print(f"  rank {rank}: {card}")
    checked = check_links(world)
    console.print("Links" if checked.links else "Links\n  none: there is one rank")
    for (first, second), link in checked.links.items():
        console.print(
            f"  ranks {first} and {second}: intact, {link.bytes_per_second / 1e9:.1f} GB/s, "
            f"{link.latency_seconds * 1e6:.0f} microseconds"
        )
    if checked.notice:
        console.print(checked.notice, style="yellow")


def _card(world: World) -> str:
    if world.device.type != "cuda":
        return f"the CPU, {torch.get_num_threads()} thread(s)"
    card, (free, total) = torch.cuda.get_device_properties(), torch.cuda.mem_get_info()
    return (
        f"{card.name}, compute capability {card.major}.{card.minor}, {free / GIB:.1f} of "
        f"{total / GIB:.1f} GiB free, {'fast path' if has_kernels(world.device) else 'plain torch'}"
    )

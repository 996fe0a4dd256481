"""What `evaluate`, `generate` and `merge` share: a model with a finished adapter, or with none."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from torch import nn

from ..config import UseOptions
from ..errors import UserError
from ..model.adapter_config import read_config
from ..model.source import Source
from ..planning.profiles import Profile
from ..runtime.executor import Executor
from ..runtime.links import check_links
from ..runtime.transfers import Transfers
from ..runtime.world import World
from ..storage.checkpoints import STATE_FILE
from ..storage.run_folder import PLAN_FILE
from .job import Job, choose_dtype
from .layout import lay_out


def run_file(adapter: str | None, name: str) -> Path | None:
    """A file that a run left: beside its adapter, or above a checkpoint's."""
    folder = Path(adapter or "").expanduser().absolute()
    places = (folder, folder.parent)[: 1 + folder.name.startswith("checkpoint-")] if adapter else ()
    return next((place / name for place in places if (place / name).is_file()), None)


class Trained(NamedTuple):
    quantization: str
    dtype: str


def trained_in(adapter: str) -> Trained | None:
    """How a run or a checkpoint held its base. Another program's adapter does not say."""
    for name in (STATE_FILE, PLAN_FILE):
        if file := run_file(adapter, name):
            with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
                stored = json.loads(file.read_bytes())
                return Trained(*(stored.get("settings", stored)[key] for key in Trained._fields))
    return None


def with_runs_base(given: dict[str, Any], option: str = "adapter") -> dict[str, Any]:
    """What the user left open is as the adapter was trained: the model, its commit, its format."""
    if not (adapter := given.get("adapter")):
        if not given.get("model_name_or_path"):
            raise UserError("Give model_name_or_path, or adapter, or both.")
        return given
    config, found = read_config(Path(adapter).expanduser(), option), {}
    if given.get("model_name_or_path") in (None, config.base_model_name_or_path):
        found = {"model_name_or_path": config.base_model_name_or_path}
        found["model_revision"] = config.revision
    if trained := trained_in(adapter):
        # Any other format came with the checkpoint, and will again.
        is_ours = trained.quantization in ("nf4", "fp4", "int8")
        found["quantization"] = trained.quantization if is_ours else "none"
    found |= {name: value for name, value in given.items() if value is not None}
    if not found.get("model_name_or_path"):
        raise UserError(f"{adapter} does not name its base model, so the command must.")
    return found


def source_of(options: UseOptions) -> Source:
    """With the run's tokenizer, which has the template that training used."""
    source = Source(
        str(options.model_name_or_path), options.model_revision, options.trust_remote_code
    )
    if file := run_file(options.adapter, "tokenizer_config.json"):
        source.tokenizer_folder = file.parent
    return source


class Pipeline:
    """The stages of a model that only runs forward. Every GPU is one of them."""

    def __init__(self, world: World, options: UseOptions, console: Console) -> None:
        self._world, self._console = world, console
        world.start(options.stall_seconds)
        self._checked, self._capability = check_links(world), world.least_capability()
        if self._checked.notice:
            console.print(self._checked.notice, style="yellow")

    def job(self, options: UseOptions, source: Source, **changes: Any) -> Job:
        if options.num_stages not in ("auto", size := self._world.size):
            raise UserError(f"num_stages must be {size} here: every GPU is a stage.")
        # The least that training would take is a little more than this does.
        lean: dict[str, Any] = {"recompute": "full", "optim": "sgd", "cuda_graphs": "none"}
        options = replace(options, num_stages=size, matmul="exact", **lean, **changes)
        dtype = choose_dtype(options, self._capability)
        return Job(options, size, dtype, None, source=source, adapter_option="adapter")

    def load(
        self, job: Job, wrap: Callable[[nn.Module], nn.Module] = lambda layer: layer
    ) -> tuple[Executor, Transfers, Profile]:
        world, link = self._world, self._checked.slowest()
        with world.agreeing():
            job.weights  # noqa: B018  (fails now if a tensor is missing)
        report, module, stage = lay_out(job, world, link, self._console, wrap)
        module.eval()
        return stage.executor, Transfers(range(world.size), stage.allocate), report.profile

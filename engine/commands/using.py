"""The stages of a model that only runs forward, for `evaluate` and `generate`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from rich.console import Console
from torch import nn

from ..config import GenerateOptions, UseOptions
from ..data.examples import Examples
from ..data.micro_batches import MicroBatcher
from ..data.steps import Steps
from ..errors import UserError
from ..model.decoding import Predicting, Remembering
from ..model.rotary import steady_length
from ..model.stages import Decoder, Head
from ..planning.profiles import Profile
from ..planning.workload import Workload
from ..reporting.progress import working
from ..runtime.executor import Executor
from ..runtime.generation import Generator
from ..runtime.scoring import STRIDE, score
from ..runtime.transfers import Transfers
from ..runtime.world import World
from .inputs import Model
from .job import Job, choose_dtype
from .layout import Wrap, lay_out, take_cards


class Pipeline:
    """Every GPU is one stage. Each use plans and loads the model for its own inputs."""

    def __init__(self, world: World, options: UseOptions, model: Model, console: Console) -> None:
        self.world, self.model, self._options, self._console = world, model, options, console
        self._link, self._capability = take_cards(world, options, console)

    def job(self, max_length: int) -> Job:
        if self._options.num_stages not in ("auto", size := self.world.size):
            raise UserError(f"num_stages must be {size} here: every GPU is a stage.")
        # The least that training would take is a little more than this does.
        lean: dict[str, Any] = {"recompute": "full", "optim": "sgd", "cuda_graphs": "none"}
        lean |= {"matmul": "exact", "shuffle": False, "max_steps": None, "num_train_epochs": 1}
        options = replace(self._options, num_stages=size, max_length=max_length, **lean)
        return Job(options, size, choose_dtype(options, self._capability), None, model=self.model)

    def scores(self, job: Job, parts: list[Examples], wrap: Wrap = lambda x: x) -> list[np.ndarray]:
        """What the head gives for each example of one or two parts. The last decides the plan."""
        steps, found = Steps(parts[-1], STRIDE, job.options), []
        job.workload = steps.workload(job.shape, parts[0], job.may_share)
        executor, transfers, profile = self._load(job, wrap)
        batcher = MicroBatcher.of(executor.plan, profile, 0, 0)
        for examples in parts:
            with (
                working(self._console, "Scoring", len(examples)) as advance,
                self.world.sentinel.watching(executor.doing),
            ):
                found.append(score(self.world, executor, transfers, batcher, examples, advance))
        return found

    def generator(
        self, options: GenerateOptions, prompts: list[list[int]], end_tokens: Collection[int]
    ) -> Generator:
        """With no `prompts`, it has room for one of `max_length`."""
        with self.world.agreeing():
            longest = max(map(len, prompts), default=options.max_length)
            job = self.job(longest + options.max_new_tokens)
            job = job if job.is_steady else self.job(steady_length(job.architecture))
            lanes = count, room = min(job.batch_size, len(prompts) or 1), job.options.max_length
            if prompts and longest >= room:
                raise UserError(f"A prompt has {longest} tokens, and the model room for {room}.")
            if max(map(max, prompts), default=0) >= job.shape.vocabulary:
                raise UserError("A prompt holds a token that is outside the model's vocabulary.")
        cache_bytes = 2 * count * room * job.shape.key_width * job.shape.value_bytes
        job.shape = replace(job.shape, cache_bytes=cache_bytes)
        job.workload = Workload.of_full_rows(job.shape, count, min(longest, room))

        def wrap(layer: nn.Module) -> nn.Module:
            if isinstance(layer, Decoder):
                return Remembering(layer, *lanes)
            return Predicting(layer) if isinstance(layer, Head) else layer

        executor, transfers, _ = self._load(job, wrap)
        return Generator(self.world, executor, transfers, options, end_tokens, *lanes)

    def _load(self, job: Job, wrap: Wrap) -> tuple[Executor, Transfers, Profile]:
        with self.world.agreeing():
            job.weights  # noqa: B018  (fails now if a tensor is missing)
        report, module, stage = lay_out(job, self.world, self._link, self._console, wrap)
        module.eval()
        return stage.executor, Transfers(range(self.world.size), stage.allocate), report.profile

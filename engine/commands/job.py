"""Everything that is read and checked before a plan is made. No weight is touched."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..config import Options, UseOptions
from ..data.dataset import Dataset, Weighted, prepare
from ..data.examples import Examples
from ..data.micro_batches import MicroBatcher
from ..data.steps import Steps
from ..errors import UserError
from ..model.adapter_config import new_config, settle_pooling
from ..model.adapters import Adapters
from ..model.architecture import Architecture
from ..model.loading import Loader
from ..model.quantized import stored_format
from ..model.rotary import steady_length
from ..model.row import Row
from ..model.self_check import self_check
from ..model.source import MERGED_KEY
from ..model.tokens import check_tables
from ..model.trained import is_untrained
from ..model.weights import Weights
from ..planning.advice import eight_bit_gains, offload_price, why_idle, why_not_fit
from ..planning.catalogue import LEAST_CAPABILITY
from ..planning.device_map import read_max_memory
from ..planning.offload import Allowance
from ..planning.planner import make_plan
from ..planning.profiles import Profile
from ..planning.request import Request
from ..planning.workload import Workload
from ..reporting.plan import PlanReport
from ..runtime.executor import to_device
from .inputs import Model, open_model
from .shape import shape_of


class Job:
    def __init__(
        self,
        options: Options,
        num_gpus: int,
        dtype: str,
        mix: list[Weighted] | None,
        advance: Callable[[int], None] = lambda count: None,
        model: Model | None = None,
    ) -> None:
        """With no `mix`, every example is taken to be `max_length` long. `advance` counts rows."""
        self.source, self._adapter = model or open_model(options)
        self.memory_limits, self.host_limit = read_max_memory(options.max_memory, num_gpus)
        self._stored_format = stored_format(self.source.quantization)
        # Such weights lie so near their old values that quantizing rounds the adapter away.
        usual: Any = "none" if getattr(self.source.config, MERGED_KEY, None) else "nf4"
        options = replace(options, quantization=options.quantization or usual)
        self.quantization = self._stored_format or str(options.quantization)
        self.architecture = Architecture(
            self.source.config, options.max_length, getattr(torch, dtype)
        )
        if self.source.config.model_type != "llama":  # the tests hold that one to stock
            self_check(self.architecture, packed)
        # A model with a table of positions takes no longer sequence.
        self.options = options = replace(options, max_length=self.architecture.max_length)
        self.is_steady = steady_length(self.architecture) == options.max_length
        self.may_share = options.share_prefixes and self.is_steady
        self.request = Request.read(options, self.architecture.parts(), num_gpus)
        dataset = None
        if mix:
            vocabulary = len(self.architecture.part(self.architecture.embedding).weight)
            dataset = prepare(mix, self.source.tokenizer, vocabulary, options, advance)
        self.adapters = self._adapters(self.source.added_ids)
        self.shape = shape_of(self.architecture, self.adapters, self.quantization, options)
        if self.adapters.head_weights and self.shape.num_layers + 1 in self.request.allowance.parts:
            raise UserError("device_map puts the head on cpu, but a trained head needs a GPU.")

        self.batch_size = options.examples_per_step(num_gpus)
        self.data: tuple[Dataset, Steps] | None = None
        if dataset is None:
            self.workload = Workload.of_full_rows(self.shape, self.batch_size, options.max_length)
        else:
            steps = Steps(dataset.train, self.batch_size, options, dataset.weights)
            self.data = dataset, steps
            self.workload = steps.workload(self.shape, dataset.validation, self.may_share)

    def learn_end_token(self) -> str | None:
        """A frozen head could never give a token that it has not learned, so its rows are trained.

        This reads the head's weights. Returns what to tell the user.
        """
        assert self.data
        model, token = self.architecture, json.loads(self.data[0].template)["end_token_id"]
        rows = self.adapters.rows.get(model.embedding if self.adapters.is_tied else model.head, [])
        if token is None or token in rows or model.head in self.adapters.saved or not self.weights:
            return None
        if not is_untrained(self.weights.read(self.weights.table_name(model.head)), token):
            return None
        fault = f"The model has never learned the token {token}, with which the answers end"
        if self.options.init_adapter or self.shape.num_layers + 1 in self.request.allowance.parts:
            return f"{fault}, and cannot learn it with this init_adapter or device_map."
        adapters = self._adapters([*self.source.added_ids, token])
        if not adapters.head_weights:
            return f"{fault}, and cannot learn it unless modules_to_save names the head too."
        self.adapters = adapters
        self.shape = shape_of(model, adapters, self.quantization, self.options)
        self.workload = replace(self.workload, model=self.shape)
        return f"{fault}, so its rows are trained too."

    def plan(self, profile: Profile, compares: bool = True) -> PlanReport:
        """If it `compares`, the naive split is planned too."""
        workload, request = self.workload, self.request.on_cards(profile.cards)
        plan, facts = make_plan(workload, profile, request), self._facts()
        if not plan.fits:
            return PlanReport(plan, profile, facts, why_not_fit(plan, workload, profile, request))
        speedup = None
        if compares and len(profile.cards) > 1 and request.schedule != "naive":
            most = Allowance(request.allowance.most)
            naive = make_plan(
                workload, profile, Request(len(profile.cards), "naive", allowance=most)
            )
            speedup = naive.step_seconds / plan.step_seconds if naive.fits else None
        can_grow = not self.data or self.data[1].epoch_examples > self.batch_size
        advice = why_idle(plan, workload) if can_grow else None
        gains = eight_bit_gains(plan, workload, profile, request.recompute)
        price = offload_price(plan, workload, profile, request.recompute)
        return PlanReport(plan, profile, facts, advice, speedup, gains, price)

    @cached_property
    def weights(self) -> Weights | None:
        """None if they are to be random."""
        if self.options.random_weights:
            return None
        found = Weights(self.source, self.architecture, self.source.num_stored_tokens)
        found.check_complete()
        return found

    def loader(self, device: torch.device, weights: Weights | None) -> Loader:
        """With no `weights`, they are random."""
        how = self.quantization, self.options.matmul, device, bool(self._stored_format)
        return Loader(self.architecture, self.adapters, weights, *how)

    def _adapters(self, more_tokens: list[int]) -> Adapters:
        """A model that is only used has none but a stored one."""
        options, is_used = self.options, isinstance(self.options, UseOptions)
        config = self._adapter.config if self._adapter else new_config(options, more_tokens)
        if self.source.added_names and not self._adapter:
            check_tables(self.architecture, options.modules_to_save)
        if config.use_qalora and not is_used:
            settle_pooling(config, self.source.quantization, self.quantization)
        return Adapters(config, self._adapter, self.architecture, options.seed, not is_used)

    def _facts(self) -> dict[str, Any]:
        num_trainable = self.adapters.num_weights
        facts = {
            "model": self.source.name,
            "num_layers": self.shape.num_layers,
            "quantization": self.shape.quantization,
            "dtype": self.shape.dtype,
            "matmul": self.shape.matmul,
            "num_weights": self.architecture.num_weights + num_trainable,
            "num_trainable": num_trainable,
            "needs_merge": self.adapters.why_merge(),
            "added_tokens": self.source.added_names,
            "objective": "dpo" if self.workload.paired else "sft",
            "batch_size": self.batch_size,
        }
        if self.data:
            dataset, steps = self.data
            facts |= {
                "num_examples": len(dataset.train),
                "num_validation_examples": len(dataset.validation),
                "num_cut_rows": dataset.num_cut_rows,
                "num_dropped_rows": dataset.num_dropped_rows,
                "num_steps": steps.total,
                "num_epochs": steps.total / steps.per_epoch,
            }
        return facts


def packed(
    examples: Iterable[tuple[list[int], list[int]]], device: torch.device, row_multiple: int = 1
) -> tuple[torch.Tensor, Row]:
    """Ids and their labels as one row, in the order given."""
    each = Examples.of(list(map(np.array, examples)))
    return to_device(MicroBatcher(0, row_multiple).row(each, np.arange(len(each)), 0), device)


def choose_dtype(options: Options, capability: float | None) -> str:
    """Checks the types against the oldest card's compute capability; None on the CPU."""
    if capability is None:
        return "float32" if options.dtype == "auto" else options.dtype
    for name, otherwise in (("dtype", "float16"), ("matmul", "exact")):
        value = getattr(options, name)
        if capability < (least := LEAST_CAPABILITY.get(value, 0)):
            cure = (
                "int8" if value == "fp8" and capability >= LEAST_CAPABILITY["int8"] else otherwise
            )
            raise UserError(
                f"{name} {value} needs cards of compute capability {least} or more, and one of "
                f"these has {capability}. Use {name} {cure}."
            )
    if options.dtype == "float32" and options.matmul != "exact":
        raise UserError(f"matmul {options.matmul} needs a 16-bit dtype on GPUs.")
    if options.dtype != "auto":
        return options.dtype
    return "bfloat16" if capability >= LEAST_CAPABILITY["bfloat16"] else "float16"

"""Everything that is read and checked before a plan is made. No weight is touched."""

from collections.abc import Callable
from typing import Any

import torch

from ..config import Options
from ..data.dataset import Dataset, Weighted, prepare
from ..data.steps import Steps
from ..errors import UserError
from ..kernels.formats import FORMATS
from ..model.adapters import Adapters
from ..model.architecture import Architecture
from ..model.loading import Loader
from ..model.source import Source
from ..planning.advice import eight_bit_gains, offload_price, why_idle, why_not_fit
from ..planning.catalogue import LEAST_CAPABILITY
from ..planning.device_map import read_max_memory
from ..planning.offload import Allowance
from ..planning.planner import make_plan
from ..planning.profiles import Profile, read_profile
from ..planning.request import Request
from ..planning.workload import OPTIMIZER_BYTES, ModelShape, Workload
from ..reporting.plan import PlanReport


class Job:
    def __init__(
        self,
        options: Options,
        num_gpus: int,
        dtype: str,
        mix: list[Weighted] | None,
        advance: Callable[[int], None] = lambda count: None,
    ) -> None:
        """With no `mix`, every example is taken to be `max_length` long. `advance` counts rows."""
        assert options.model_name_or_path
        self.options, self.dtype = options, getattr(torch, dtype)
        self.memory_limits, self.host_limit = read_max_memory(options.max_memory, num_gpus)
        self.source = Source(
            options.model_name_or_path, options.model_revision, options.trust_remote_code
        )
        self.architecture = Architecture(self.source.config, options.max_length)
        self.quantization = self.architecture.quantization or options.quantization
        self.request = Request.read(options, self.architecture.parts(), num_gpus)
        self.adapters = Adapters(options, self.architecture)
        self.shape = self._shape(dtype)
        self.saved_profile = None
        if options.profile:
            self.saved_profile = read_profile(options.profile).for_model(self.shape)

        self.batch_size = options.examples_per_step(num_gpus)
        self.data: tuple[Dataset, Steps] | None = None
        if not mix:
            self.workload = Workload.of_full_rows(self.shape, self.batch_size, options.max_length)
        else:
            dataset = prepare(mix, self.source.tokenizer, self.shape.vocabulary, options, advance)
            steps = Steps(dataset.train, self.batch_size, options, dataset.weights)
            self.data = dataset, steps
            self.workload = steps.workload(self.shape, dataset.validation, options.share_prefixes)

    def plan(self, profile: Profile) -> PlanReport:
        workload, request = self.workload, self.request.on_cards(profile.cards)
        plan, facts = make_plan(workload, profile, request), self._facts()
        if not plan.fits:
            return PlanReport(plan, profile, facts, why_not_fit(plan, workload, profile, request))
        speedup = None
        if len(profile.cards) > 1 and request.schedule != "naive":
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

    def loader(self, device: torch.device, source: Source | None) -> Loader:
        """With no `source`, weights are random."""
        formats = self.quantization, self.options.matmul
        return Loader(self.architecture, self.adapters, source, *formats, device, self.dtype)

    def _shape(self, dtype: str) -> ModelShape:
        config, options = self.architecture.config, self.options
        matrices = [linear.weight.shape for linear in self.architecture.linears(0).values()]
        stored = FORMATS[self.quantization].stored_bytes
        return ModelShape(
            num_layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            mlp=config.intermediate_size,
            query_width=config.num_attention_heads * config.head_dim,
            key_width=config.num_key_value_heads * config.head_dim,
            vocabulary=config.vocab_size,
            tied=config.tie_word_embeddings,
            quantization=self.quantization,
            dtype=dtype,
            matmul=options.matmul,
            layer_weights=sum(shape.numel() for shape in matrices),
            layer_bytes=sum(stored(rows, columns, self.dtype) for rows, columns in matrices),
            adapter_weights=max(self.adapters.weights_per_layer),
            adapter_ranks=max(self.adapters.ranks_per_layer),
            dropout=self.adapters.config.lora_dropout > 0,
            optimizer_bytes=OPTIMIZER_BYTES[options.optim],
        )

    def _facts(self) -> dict[str, Any]:
        num_trainable = self.adapters.num_weights
        facts = {
            "model": self.source.name,
            "num_layers": self.shape.num_layers,
            "quantization": self.shape.quantization,
            "dtype": self.shape.dtype,
            "matmul": self.shape.matmul,
            "num_weights": self.architecture.skeleton.num_parameters() + num_trainable,
            "num_trainable": num_trainable,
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

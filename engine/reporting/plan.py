"""The plan, for people and for scripts."""

from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Table

from ..planning.catalogue import GIB
from ..planning.offload import Offload
from ..planning.planner import Plan
from ..planning.profiles import Profile
from . import timeline
from .metrics import StepRecord

_OFFLOADED = {
    "embedding": "the embedding",
    "activations": "saved activations",
    "optimizer": "optimizer state",
    "head": "the head",
}


@dataclass(frozen=True)
class PlanReport:
    plan: Plan
    profile: Profile
    facts: dict[str, Any]
    """The job's counts: examples, steps and so on."""
    advice: str | None
    speedup: float | None = None
    """Over the best naive split of the same cards, if there are several and one fits."""
    matmul_gains: dict[str, float] = field(default_factory=dict)
    offload_price: float = 0.0
    """The share of a step that is spent waiting for host memory."""

    def to_json(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "fits": plan.fits,
            "advice": self.advice,
            **self.facts,
            "schedule": plan.schedule.name,
            "slack": plan.schedule.slack,
            "num_stages": plan.schedule.num_stages,
            "num_replicas": plan.num_replicas,
            "partition": [chunk.num_layers for chunk in plan.chunks],
            "micro_batch_tokens": plan.micro_batch_tokens,
            "cuda_graphs": plan.cuda_graphs,
            "share_prefixes": plan.most_keys > 0,
            "num_micro_batches": plan.num_micro_batches,
            "timings": "measured" if self.profile.measured else "catalogue",
            "step_seconds": plan.step_seconds,
            "tokens_per_second": plan.tokens_per_second,
            "speedup_over_naive": self.speedup,
            "speedup_by_matmul": self.matmul_gains,
            "offload_share_of_step": self.offload_price,
            "devices": [self._device(rank) for rank in range(len(self.profile.cards))],
        }

    def show(self, console: Console) -> None:
        plan, facts = self.plan, self.facts
        console.print(
            f"{facts['model']}: {_count(facts['num_layers'], 'layer')}, quantization "
            f"{facts['quantization']}, {facts['dtype']}; {facts['num_trainable']:,} of "
            f"{facts['num_weights']:,} weights train "
            f"({facts['num_trainable'] / facts['num_weights']:.2%})"
        )
        noun = "preference pair" if facts["objective"] == "dpo" else "example"
        per_step = f"{_count(facts['batch_size'], noun)} per step"
        if "num_examples" in facts:
            console.print(
                f"{_count(facts['num_examples'], noun)}, and "
                f"{facts['num_validation_examples']:,} for validation; "
                f"{_count(facts['num_cut_rows'], 'row')} cut at max_length, "
                f"{facts['num_dropped_rows']:,} dropped with nothing to learn from\n"
                f"{per_step}, {_count(facts['num_steps'], 'step')}, "
                f"{_count(round(facts['num_epochs'], 2), 'epoch')}"
            )
        else:
            console.print(f"{per_step}, each taken to be max_length long")
        console.print(
            f"{_count(plan.schedule.num_stages, 'stage')} x "
            f"{_count(plan.num_replicas, 'replica')}, schedule {plan.schedule.name}; "
            f"about {_count(plan.num_micro_batches, 'micro-batch', 'es')} a step, "
            f"of up to {plan.micro_batch_tokens:,} tokens"
            f"{', replayed from CUDA graphs' * plan.cuda_graphs}"
            f"{', with shared prefixes computed once' * (plan.most_keys > 0)}\n"
        )
        console.print(self._layout_table())
        if plan.fits:
            self.show_offload(console)
            basis = "measured layers" if self.profile.measured else "the card catalogue"
            over = f", {self.speedup:.2f}x the naive split" if self.speedup else ""
            console.print(
                f"\nProjected from {basis}: {plan.tokens_per_second:,.0f} tokens/s{over}; "
                f"{plan.step_seconds:.3g} s a step"
            )
            for matmul, gain in self.matmul_gains.items():
                if gain >= 1.05:
                    console.print(f"--matmul {matmul} would be about {gain:.1f}x as fast")
            if plan.schedule.num_stages > 1:
                lines = timeline.draw(plan.timeline, max(20, console.width - 10))
                for stage, line in enumerate(lines):
                    console.print(f"stage {stage:<3} {line}")
                console.print(timeline.LEGEND, style="dim")
        if slow := {card.name for card in self.profile.cards if not card.fast} - {"cpu"}:
            console.print(
                f"\nLayers run as plain torch on {', '.join(sorted(slow))}: the fast path needs "
                "Triton, a card from Ampere on, a 16-bit dtype, and a family known to compile."
            )
        if facts["needs_merge"]:
            console.print(
                f"\nThe adapter has {facts['needs_merge']}. Servers that take only plain LoRA will "
                "need it merged: stagetune merge."
            )
        if self.advice:
            console.print(f"\n{self.advice}", style="yellow")

    def show_outcome(self, console: Console, steps: list[StepRecord]) -> None:
        """What each rank did in a median step, beside the prediction."""
        record = sorted(steps, key=lambda each: each.step_seconds)[len(steps) // 2]
        table = _table("rank", "busy s", "predicted", "peak GiB", "predicted")
        for rank, (own, last) in enumerate(zip(record.ranks, steps[-1].ranks, strict=True)):
            device, card = self._device(rank), self.profile.cards[rank]
            context = card.context_bytes * (card.name != "cpu")  # a CPU rank's figure includes it
            table.add_row(
                str(rank),
                f"{own.busy_seconds:.3g}",
                f"{device['busy_seconds']:.3g}",
                f"{(last.peak_reserved_bytes + context) / GIB:.2f}",
                f"{device['peak_bytes'] / GIB:.2f}",
            )
        console.print(
            f"A median step took {record.step_seconds:.3g} s; "
            f"the plan said {self.plan.step_seconds:.3g}."
        )
        console.print(table)

    def show_offload(self, console: Console) -> None:
        if not self.plan.host_bytes:
            return
        console.print(
            f"\nOffloaded to {self.plan.host_bytes / GIB:.1f} GiB of pinned host memory, at about "
            f"{self.offload_price:.1%} of the step's time:"
        )
        for rank in range(len(self.profile.cards)):
            device = self._device(rank)
            layers = _count(len(device["offloaded_layers"]), "layer")
            if names := [_OFFLOADED.get(name, layers) for name in device["offloaded"]]:
                console.print(f"  rank {rank}: {', '.join(names)}")

    def _device(self, rank: int) -> dict[str, Any]:
        plan, card = self.plan, self.profile.cards[rank]
        stage, replica = divmod(rank, plan.num_replicas)
        load, chunks = plan.loads[stage], plan.schedule.chunks_of(stage)
        return {
            "name": card.name,
            "stage": stage,
            "replica": replica,
            "layers": [index for chunk in chunks for index in plan.layers(chunk)],
            "recomputed_layers": [index for chunk in chunks for index in plan.recomputed(chunk)],
            "embedding": any(chunk.has_embedding for chunk in load.chunks),
            "head": any(chunk.has_head for chunk in load.chunks),
            "offloaded": [
                name.removeprefix("num_")
                for name in Offload._fields
                if any(getattr(chunk.offload, name) for chunk in load.chunks)
            ],
            "offloaded_layers": [index for chunk in chunks for index in plan.offloaded(chunk)],
            "host_bytes": load.host_bytes,
            "weight_bytes": load.weight_bytes,
            "tensor_bytes": load.tensor_bytes,
            "peak_bytes": load.peak_bytes,
            "memory_bytes": card.memory_bytes,
            "busy_seconds": load.seconds,
        }

    def _layout_table(self) -> Table:
        table = _table("rank", "card", "holds", "recomputed", "peak GiB", "of", "busy")
        for rank in range(len(self.profile.cards)):
            device = self._device(rank)
            ranges = filter(
                None, map(self.plan.layers, self.plan.schedule.chunks_of(device["stage"]))
            )
            parts = [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges]
            table.add_row(
                str(rank),
                device["name"],
                ", ".join(["embedding"] * device["embedding"] + parts + ["head"] * device["head"]),
                f"{len(device['recomputed_layers'])} of {len(device['layers'])}",
                f"{device['peak_bytes'] / GIB:.1f}",
                f"{device['memory_bytes'] / GIB:.1f}",
                f"{device['busy_seconds'] / self.plan.step_seconds:.0%}",
            )
        return table


def _count(number: float, noun: str, ending: str = "s") -> str:
    return f"{number:,.12g} {noun}{ending * (number != 1)}"


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False)

"""What a machine's cards hold and how long they take over one model, and the file that saves it."""

import json
from bisect import bisect_left
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import UserError
from .workload import ModelShape

FORMAT_VERSION = 2
_SINGLE = ("update", "host_bytes_per_second", "alone")


@dataclass(frozen=True)
class Timings:
    """Seconds for one row, at each of the row lengths in `tokens`."""

    tokens: tuple[int, ...]
    forward: tuple[float, ...]
    """One decoder layer, like the next two."""
    backward: tuple[float, ...]
    recomputed_backward: tuple[float, ...]
    embedding: tuple[float, ...]
    head_forward: tuple[float, ...]
    """By supervised tokens. The head computes most of its gradient on the way forward."""
    head_backward: tuple[float, ...]
    update: float
    """The optimizer's time for one layer's adapters, once a step."""
    launch: tuple[float, ...]
    """The least that a layer's three passes take without CUDA graphs: the host's time for them."""
    host_bytes_per_second: float = 12e9
    """Between pinned host memory and the card."""
    alone: float = 1.0
    """What the curves come to while no other rank works. CPU ranks share caches and memory."""

    def at(self, curve: tuple[float, ...], tokens: int) -> float:
        """A curve's value: level before its first point, and proportional past its last."""
        index = bisect_left(self.tokens, tokens)
        if index == 0:
            return curve[0]
        if index == len(curve):
            return curve[-1] * tokens / self.tokens[-1]
        share = (tokens - self.tokens[index - 1]) / (self.tokens[index] - self.tokens[index - 1])
        return curve[index - 1] + share * (curve[index] - curve[index - 1])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Timings":
        single: Any = {k: float(v) for k, v in stored.items() if k in _SINGLE}
        curves: Any = {k: tuple(map(float, v)) for k, v in stored.items() if k not in single}
        if not all(single[name] > 0 for name in single.keys() - {"update"}):
            raise ValueError("rates and shares must be positive")
        tokens = tuple(map(int, curves.pop("tokens")))
        if not tokens or tokens[0] < 1 or list(tokens) != sorted(set(tokens)):
            raise ValueError("tokens must be positive and rising")
        if len(launch := curves.pop("launch")) != 3:
            raise ValueError("launch needs three times")
        if any(len(curve) != len(tokens) or not min(curve) > 0 for curve in curves.values()):
            raise ValueError("each curve needs a positive time for each of tokens")
        return cls(tokens, launch=launch, **single, **curves)


@dataclass(frozen=True)
class Card:
    name: str
    memory_bytes: int
    """What a rank may use, `context_bytes` included."""
    context_bytes: int
    """What the CUDA context, the libraries and NCCL take beside tensors."""
    fast: bool
    """Whether it runs the compiled path, which holds fewer activations."""
    timings: Timings
    machine: int = 0
    host_bytes: int | None = None
    """The host memory that the cards of its machine may offload into; None if it is not known."""


@dataclass(frozen=True)
class Link:
    bytes_per_second: float
    latency_seconds: float

    def seconds(self, num_bytes: float) -> float:
        return self.latency_seconds + num_bytes / self.bytes_per_second


@dataclass(frozen=True)
class Profile:
    """A card for each rank, and the slowest link between them."""

    model: ModelShape
    cards: tuple[Card, ...]
    link: Link
    measured: bool

    @property
    def row_multiple(self) -> int:
        """Rows are filled up to a multiple of this, which GPU kernels and allocators prefer."""
        return 16 if any(card.fast for card in self.cards) else 1

    def with_memory(self, sizes: list[int | None], host_bytes: int | None = None) -> "Profile":
        """The same cards, with `memory_bytes` and `host_bytes` replaced where a size is given."""
        cards = (
            replace(c, memory_bytes=size or c.memory_bytes, host_bytes=host_bytes or c.host_bytes)
            for c, size in zip(self.cards, sizes, strict=True)
        )
        return replace(self, cards=tuple(cards))

    def within(self, sizes: list[int | None], host_bytes: int | None = None) -> "Profile":
        """The same, but a size that is given makes nothing larger."""
        lowered = [n and min(n, c.memory_bytes) for n, c in zip(sizes, self.cards, strict=True)]
        hosts = filter(None, [host_bytes, *(card.host_bytes for card in self.cards)])
        return self.with_memory(lowered, host_bytes and min(hosts))

    def with_timings(self, timed: "Profile") -> "Profile":
        """The same cards, with the timings and the link of another profile."""
        if len(timed.cards) != len(self.cards):
            raise UserError(
                f"profile has {len(timed.cards)} cards, but this run {len(self.cards)}."
            )
        pairs = zip(self.cards, timed.cards, strict=True)
        return replace(
            timed, model=self.model, cards=tuple(replace(a, timings=b.timings) for a, b in pairs)
        )

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)

    def for_model(self, model: ModelShape) -> "Profile":
        """The timings hold for any number of the same layers, and for no others."""
        for name in _TIMED:
            if (theirs := getattr(self.model, name)) != (ours := getattr(model, name)):
                raise UserError(f"profile was taken with {name} {theirs}, but this run has {ours}.")
        return replace(self, model=model)


def read_profile(file: str | Path) -> Profile:
    try:
        stored = json.loads(Path(file).expanduser().read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"profile: {file} was written by a newer stagetune.")
        cards = tuple(
            Card(**card | {"timings": Timings.from_json(card["timings"])})
            for card in stored["cards"]
        )
        link = Link(**stored["link"])
        if not cards or not link.bytes_per_second > 0:
            raise ValueError("it needs a card, and a link with a rate")
        return Profile(ModelShape(**stored["model"]), cards, link, stored["measured"])
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"profile: cannot read {file}: {error!r}") from None


_TIMED = (
    "hidden", "mlp", "query_width", "key_width", "vocabulary", "quantization", "dtype", "matmul",
    "adapter_weights", "dropout",
)  # fmt: skip

"""Cards known by name, and their timings worked out from a few rates.

The H100's rates are fitted to measurements. The others are vendors' peak figures, scaled by the
share of its peak that such a card is expected to sustain, so their timings are estimates.
"""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..errors import UserError
from .profiles import Card, Link, Profile, Timings
from .workload import ModelShape, Workload

GIB = 2**30
MOST_CARDS = 1024
EIGHT_BIT_GAIN = 1.6
"""The rate of 8-bit matmuls over that of 16-bit ones."""
LEAST_CAPABILITY = {"bfloat16": 8.0, "int8": 8.0, "fp8": 8.9}


@dataclass(frozen=True)
class Spec:
    capability: float
    usable_gib: float
    teraflops: float
    """Sustained, in 16 bits with 32-bit accumulation."""
    memory_gb_per_second: float
    host_gb_per_second: float
    """The PCIe rate. Without NVLink, a transfer crosses it twice, through the host."""
    nvlink_gb_per_second: float = 0
    int8_gain: float = EIGHT_BIT_GAIN
    """GeForce cards run 16-bit matmuls that accumulate in 32 bits at half rate, but not INT8."""
    context_gib: float = 0.5


CARDS = {
    "h200": Spec(9.0, 139.8, 730, 4800, 50, 350, context_gib=0.87),
    "h100": Spec(9.0, 79.1, 730, 3350, 50, 350, context_gib=0.87),
    "a100": Spec(8.0, 79.1, 255, 2039, 24, 230, context_gib=0.6),
    "a100-40gb": Spec(8.0, 39.4, 250, 1555, 24, 230, context_gib=0.6),
    "l40s": Spec(8.9, 44.4, 230, 864, 24),
    "l4": Spec(8.9, 22.0, 65, 300, 24),
    "a10": Spec(8.6, 22.0, 75, 600, 24),
    "a10g": Spec(8.6, 22.0, 63, 600, 24),
    "a40": Spec(8.6, 44.3, 115, 696, 24),
    "rtxa6000": Spec(8.6, 47.4, 120, 768, 24),
    "rtxa5000": Spec(8.6, 23.6, 90, 768, 24),
    "rtxa4000": Spec(8.6, 15.6, 62, 448, 24),
    "v100": Spec(7.0, 15.7, 90, 900, 12),
    "v100-32gb": Spec(7.0, 31.7, 90, 900, 12),
    "t4": Spec(7.5, 14.6, 27, 320, 12),
    "rtx2060": Spec(7.5, 5.7, 23, 336, 12),
    "rtx2080ti": Spec(7.5, 10.6, 48, 616, 12),
    "rtx3060": Spec(8.6, 11.6, 24, 360, 24, int8_gain=3),
    "rtx3060ti": Spec(8.6, 7.7, 31, 448, 24, int8_gain=3),
    "rtx3070": Spec(8.6, 7.7, 38, 448, 24, int8_gain=3),
    "rtx3080": Spec(8.6, 9.7, 56, 760, 24, int8_gain=3),
    "rtx3080ti": Spec(8.6, 11.6, 64, 912, 24, int8_gain=3),
    "rtx3090": Spec(8.6, 23.6, 67, 936, 24, int8_gain=3),
    "rtx3090ti": Spec(8.6, 23.6, 75, 1008, 24, int8_gain=3),
    "rtx4060": Spec(8.9, 7.7, 29, 272, 12, int8_gain=3),
    "rtx4060ti": Spec(8.9, 15.6, 42, 288, 12, int8_gain=3),
    "rtx4070": Spec(8.9, 11.6, 55, 504, 24, int8_gain=3),
    "rtx4070ti": Spec(8.9, 11.6, 76, 504, 24, int8_gain=3),
    "rtx4080": Spec(8.9, 15.6, 93, 717, 24, int8_gain=3),
    "rtx4090": Spec(8.9, 23.5, 157, 1008, 24, int8_gain=3),
    "rtx5060ti": Spec(12.0, 15.5, 45, 448, 25, int8_gain=3),
    "rtx5070": Spec(12.0, 11.5, 59, 672, 50, int8_gain=3),
    "rtx5070ti": Spec(12.0, 15.5, 84, 896, 50, int8_gain=3),
    "rtx5080": Spec(12.0, 15.5, 107, 960, 50, int8_gain=3),
    "rtx5090": Spec(12.0, 31.4, 200, 1792, 50, int8_gain=3),
}

_TOKENS = (64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 8192, 16384)
_SMALL_KERNEL_SECONDS = 1e-4
"""What a pass through a layer takes however short its row is."""
_LAUNCH_SECONDS = (2.0e-3, 2.3e-3, 3.2e-3)
"""The host's time to launch a layer's forward, backward and recomputed backward pass."""


def card_names(gpus: str) -> list[str]:
    """Reads `rtx3090,rtx3090` and `8xa100`."""
    names: list[str] = []
    for entry in re.sub(r"\s", "", gpus.lower()).split(","):
        repeated = re.fullmatch(r"(\d{1,9})x(.+)", entry)
        count, name = (int(repeated[1]), repeated[2]) if repeated else (1, entry)
        if not 0 < count <= MOST_CARDS - len(names):
            raise UserError(f"gpus: name between 1 and {MOST_CARDS} cards.")
        names += [name] * count
    return names


def short_name(driver_name: str) -> str:
    """The catalogue's name for a card that the driver calls, say, NVIDIA GeForce RTX 3090."""
    words = re.findall(r"[a-z0-9]+", driver_name.lower())
    runs = {"".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)}
    runs |= {f"{run}-{word}" for run in runs for word in words}  # a size, as in v100-32gb
    return max(runs & CARDS.keys(), key=len, default="-".join(words))


def find(name: str) -> Spec:
    if name not in CARDS:
        close = "".join(f" Did you mean {c}?" for c in difflib.get_close_matches(name, CARDS, 1))
        raise UserError(f"gpus: no card is called {name!r}.{close} Known: {', '.join(CARDS)}.")
    return CARDS[name]


def _nearest(name: str) -> Spec:
    """An unlisted card is taken for a consumer's, unless it is named like an H800 or a B200."""
    return CARDS.get(name) or CARDS["h100" if re.search(r"[abh]\d00", name) else "rtx3090"]


def link(names: Iterable[str]) -> Link:
    rate = min(s.nvlink_gb_per_second or s.host_gb_per_second / 2 for s in map(_nearest, names))
    return Link(rate * 1e9, 5e-5)


def on_cards(profile: Profile, names: list[str]) -> Profile:
    """A saved profile's cards, in another number or order."""
    cards = {card.name: card for card in profile.cards}
    if unknown := set(names) - cards.keys():
        raise UserError(f"gpus: the profile has no {unknown.pop()}, only {', '.join(cards)}.")
    if len(profile.cards) == 1 < len(names):  # it has seen no link, and no NCCL
        profile = replace(profile, link=link(names))
        if (name := names[0]) != "cpu":
            cards[name] = replace(cards[name], context_bytes=context_bytes(name, linked=True))
    return replace(profile, cards=tuple(cards[name] for name in names))


def context_bytes(name: str, linked: bool) -> int:
    """The CUDA context, and NCCL's buffers, of which NVLink's many channels need more."""
    spec = _nearest(name)
    return int((spec.context_gib + linked * (1.5 if spec.nvlink_gb_per_second else 0.7)) * GIB)


def estimate(names: list[str], workload: Workload) -> Profile:
    """The profile of these cards in one machine."""
    model, cards = workload.model, {}
    for name in dict.fromkeys(names):
        spec = find(name)
        fast = spec.capability >= LEAST_CAPABILITY["bfloat16"] and model.value_bytes == 2
        fast = fast and model.compiles
        timings = _timings(spec, fast, model, workload.example_tokens)
        context = context_bytes(name, len(names) > 1)
        cards[name] = Card(name, int(spec.usable_gib * GIB), context, fast, timings)
    return Profile(model, tuple(cards[name] for name in names), link(cards), False)


def _timings(spec: Spec, fast: bool, model: ModelShape, example_tokens: int) -> Timings:
    flops = spec.teraflops * 1e12 / (1 if model.value_bytes == 2 else 6)
    value = model.value_bytes / (spec.memory_gb_per_second * 0.85e9)  # seconds to move one
    attention_flops = flops / 2 if fast else flops / 4
    unfused = 1 if fast else 3  # how much more often plain torch passes over memory
    inputs = 2 * model.hidden + model.query_width + model.mlp
    outputs = 2 * model.hidden + model.query_width + 2 * model.key_width + 2 * model.mlp
    stored = model.layer_weights + model.idle_weights
    expansion = 0 if model.quantization == "none" else unfused * 1.5 * stored * value

    used = model.adapter_weights * model.layer_weights / stored
    gain = {"exact": 1, "fp8": EIGHT_BIT_GAIN, "int8": spec.int8_gain}[model.matmul]

    def matmul(weights: int, tokens: int) -> float:
        return max(2 * weights * tokens / flops, weights * value)

    def frozen_matmuls(exact_weights: int, width: int, tokens: int) -> float:
        """`width` counts the values of a token that go in, which 8 bits round in a pass."""
        rounded = model.layer_weights - exact_weights
        rounding = 1.5 * width * tokens * value * (rounded > 0)
        return matmul(exact_weights, tokens) + matmul(rounded, tokens) / gain + rounding + expansion

    def layer(tokens: int) -> tuple[float, float, float]:
        attention = 2 * model.query_width * tokens * min(tokens, example_tokens) / attention_flops
        elementwise = unfused * (inputs + outputs) * tokens * value
        adapters = max(6 * used * tokens / flops, 2 * elementwise / unfused)
        dropped = model.dropout * (inputs + 3 * model.hidden) * tokens * value
        folded = fast and not model.dropout and model.quantization != "none"
        added = 0 if folded or gain > 1 else 2 * outputs * tokens * value
        forward = frozen_matmuls(model.exact_weights, inputs, tokens) + added + attention
        forward += 1.1 * elementwise + adapters / 5 + 3 * dropped + _SMALL_KERNEL_SECONDS
        backward = frozen_matmuls(model.layer_weights * (gain == 1), outputs, tokens) + added
        backward += 2.5 * attention + 2.2 * elementwise + adapters * 4 / 5
        backward += 4 * dropped + _SMALL_KERNEL_SECONDS
        again = forward - model.last_matmul_share * forward * fast
        return forward, backward, backward + again

    def head(tokens: int) -> float:
        logits = unfused * 3 * model.vocabulary * tokens * value
        return 2 * matmul(model.vocabulary * model.hidden, tokens) + logits + 3e-4

    head_back = (12 if fast else 75) * model.hidden
    forward, backward, recomputed = zip(*map(layer, _TOKENS), strict=True)
    return Timings(
        _TOKENS,
        forward,
        backward,
        recomputed,
        embedding=tuple(2 * model.hidden * tokens * value + 2e-4 for tokens in _TOKENS),
        head_forward=tuple(map(head, _TOKENS)),
        head_backward=tuple(head_back * tokens * value + 5e-5 for tokens in _TOKENS),
        update=20 * model.adapter_weights * value + 1e-4,
        launch=_LAUNCH_SECONDS,
        host_bytes_per_second=spec.host_gb_per_second * 1e9,
    )

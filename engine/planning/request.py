"""The layout options, checked, and the pipelines that they leave open."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..config import Options
from ..errors import UserError
from .device_map import read_device_map
from .offload import Allowance, Level
from .partitioners import Partitioner, read_partition, search
from .profiles import Card
from .schedules import CHUNKS_PER_STAGE, Schedule


@dataclass(frozen=True)
class Request:
    """What the user fixed. None leaves the choice to the planner."""

    num_stages: int | None = None
    schedule: str | None = None
    partition: Partitioner | tuple[int, ...] = search
    order: tuple[int, ...] | None = None
    """The stages in the order that a micro-batch first meets them."""
    micro_batch_tokens: int | None = None
    recompute: str = "auto"
    cuda_graphs: str = "auto"
    allowance: Allowance = Allowance()

    @classmethod
    def read(cls, options: Options, parts: list[str], num_gpus: int) -> "Request":
        """`parts` holds the paths of the embedding, each decoder layer and the head."""
        stages = None if options.num_stages == "auto" else options.num_stages
        name: str | None = None if options.schedule == "auto" else options.schedule
        partition, order = read_partition(options.partition, len(parts) - 2), None
        origin, on_host = f"partition {options.partition}", frozenset[int]()

        if mapped := read_device_map(options.device_map, parts):
            if options.partition != "auto":
                raise UserError("Give device_map or partition, but not both.")
            (schedule, partition, on_host), origin = mapped, "device_map"
            order = schedule.placement[: schedule.num_stages]
            if name and Schedule.over(name, order).placement != schedule.placement:
                raise UserError(f"device_map needs a schedule like {schedule.name}, not {name}.")
            if stages not in (None, len(order)):
                raise UserError(f"device_map uses {len(order)} GPUs, but num_stages is {stages}.")
            name, stages = name or schedule.name, len(order)

        if isinstance(partition, tuple):
            count = len(partition)
            each = [CHUNKS_PER_STAGE[name]] if name else [1, 2]
            possible = [count // n for n in each if count % n == 0 and num_gpus % (count // n) == 0]
            possible = [
                n for n in possible if stages in (None, n) and (n > 1 or n == count or name)
            ]
            if not possible:
                raise UserError(
                    f"{origin} makes {count} chunks, which does not suit {num_gpus} GPUs with "
                    f"num_stages {options.num_stages} and schedule {options.schedule}. A stage "
                    "holds one chunk, or two under interleaved and v; stages must divide the GPUs."
                )
            stages = possible[0]
        if stages and num_gpus % stages:
            raise UserError(f"num_stages {stages} does not divide the {num_gpus} GPUs.")
        tokens = None if options.micro_batch_tokens == "auto" else options.micro_batch_tokens
        allowance = _allowance(options, on_host)
        graphs = options.cuda_graphs
        if allowance.least or on_host - {0, len(parts) - 1}:
            if graphs == "full":
                raise UserError("cuda_graphs full needs every layer on its card, not offloaded.")
            graphs = "none"
        return cls(stages, name, partition, order, tokens, options.recompute, graphs, allowance)

    def on_cards(self, cards: Sequence[Card]) -> "Request":
        """A CPU rank gains nothing by offloading, and does only what it is told to."""
        if any(card.name == "cpu" for card in cards):
            return replace(self, allowance=self.allowance._replace(most=self.allowance.least))
        return self

    def schedules(self, cards: Sequence[Card]) -> Iterator[Schedule]:
        """Every pipeline worth a try, the simpler ones first."""
        # Whoever names a schedule or a partitioner wants a pipeline, even if replicas are faster.
        least = min(len(cards), 2 if self.schedule or self.partition is not search else 1)
        depths = [n for n in range(least, len(cards) + 1) if len(cards) % n == 0]
        for depth in [self.num_stages] if self.num_stages else depths:
            names = [self.schedule] if self.schedule else ["1f1b", "v", "interleaved"]
            if isinstance(self.partition, tuple):
                names = [n for n in names if CHUNKS_PER_STAGE[n] * depth == len(self.partition)]
            for name in names if depth > 1 else names[:1]:
                has_slack = depth > 1 and name not in ("naive", "gpipe")
                for order in self._orders(cards, depth):
                    for slack in (False, True)[: 1 + has_slack]:
                        yield Schedule.over(name, order, slack)

    def _orders(self, cards: Sequence[Card], depth: int) -> list[tuple[int, ...]]:
        given = tuple(range(depth))
        if self.order or isinstance(self.partition, tuple):
            return [self.order or given]
        # Early stages hold the most rows and the last one the head, so big cards may suit either.
        sizes = [round(cards[stage * len(cards) // depth].memory_bytes / 2**31) for stage in given]
        ranked = (tuple(sorted(given, key=lambda stage: s * sizes[stage])) for s in (-1, 1))
        return list(dict.fromkeys([given, *ranked]))


def _allowance(options: Options, on_host: frozenset[int]) -> Allowance:
    if options.offload == "none" and on_host:
        raise UserError("device_map puts parts on cpu, which offload none forbids.")
    most = Level.NONE if options.offload == "none" else Level.LAYERS
    return Allowance(most, Level.LAYERS if options.offload == "full" else Level.NONE, on_host)

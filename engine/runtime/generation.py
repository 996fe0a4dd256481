"""Continues many prompts at once. All ranks keep the same books, and hear each round's tokens."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush

import numpy as np
import torch
import transformers
from torch import Tensor

from ..config import GenerateOptions
from ..data.micro_batches import MicroBatch
from ..planning.packing import pack
from .executor import Executor
from .transfers import Transfers
from .world import World

LEAST_REACH = 512
"""The positions that a step attends over, however short its sequences are."""
_NONE = np.arange(0)


@dataclass
class _Stream:
    index: int
    ids: list[int]
    lane: int
    draws: torch.Generator
    new: list[int] = field(default_factory=list)


@dataclass
class Generator:
    """The cache has `num_lanes` lanes of `lane_tokens` slots. A prompt has one until it ends."""

    world: World
    executor: Executor
    transfers: Transfers
    options: GenerateOptions
    end_tokens: Collection[int]
    num_lanes: int
    lane_tokens: int
    num_started: int = 0

    def tokens(
        self,
        prompts: Sequence[list[int]],
        stops: Callable[[int, list[int]], bool] = lambda *_: False,
    ) -> Iterator[tuple[int, list[int], bool]]:
        """Whenever a prompt gains a token: its index, its new tokens, and whether it ends.

        `stops` is given the first two each time, and may end it sooner.
        """
        waiting, free = deque(enumerate(prompts)), list(range(self.num_lanes))
        active: list[_Stream] = []
        while waiting or active:
            while waiting and free:
                seed = (self.options.seed + self.num_started) % 2**64
                draws = torch.Generator(self.world.device).manual_seed(seed)
                index, ids = waiting.popleft()
                active.append(_Stream(index, list(ids), heappop(free), draws))
                self.num_started += 1
            with self.world.sentinel.watching(self.executor.doing):
                chosen = self._round(active)
            for stream in active.copy():
                stream.ids.append(token := chosen[stream.index])
                stream.new.append(token)
                ends = (
                    stops(stream.index, stream.new)
                    or token in self.end_tokens
                    or len(stream.new) == self.options.max_new_tokens
                    or len(stream.ids) == self.lane_tokens
                )
                if ends:
                    active.remove(stream)
                    heappush(free, stream.lane)
                yield stream.index, stream.new, ends

    def _round(self, active: list[_Stream]) -> dict[int, int]:
        """New prompts fill several rows, which overlap on the stages. The others take a step.

        The step comes first, since it scribbles in the lanes that have no part in it.
        """
        going, fresh = ([s for s in active if bool(s.new) == has] for has in (True, False))
        (rows,) = pack([len(s.ids) for s in fresh], self.executor.plan.largest_row, 1, np.inf)
        groups, logits = [[fresh[place] for place in row] for row in rows], dict[int, Tensor]()
        batches = list(map(_prompt_row, groups))
        if going:
            groups, batches = [going, *groups], [self._step_row(going), *batches]
        self.executor.run(batches, self.transfers, None, lambda i, x: logits.setdefault(i, x)[0, 0])
        own: dict[int, int] = {}
        for index, lines in logits.items():
            own |= zip(
                (s.index for s in groups[index]), self._choose(groups[index], lines), strict=True
            )
        return next(filter(None, self.world.gather(own)))

    def _step_row(self, streams: list[_Stream]) -> MicroBatch:
        """Its sizes are powers of two, so that a few CUDA graphs serve all steps."""
        lanes = np.array([stream.lane for stream in streams])
        count = min(self.num_lanes, 2 ** int(lanes.max()).bit_length())
        ids, positions = np.zeros((2, count), np.int64)
        ids[lanes], positions[lanes] = np.array([(s.ids[-1], len(s.ids) - 1) for s in streams]).T
        reach = min(self.lane_tokens, max(LEAST_REACH, 2 ** int(positions.max()).bit_length()))
        bounds = np.array([[0, count], [0, reach]], np.int32)
        return _row(ids, positions, np.arange(count), _NONE, bounds, lanes)

    def _choose(self, streams: list[_Stream], scores: Tensor) -> list[int]:
        options = self.options
        if options.repetition_penalty != 1:
            penalty = transformers.RepetitionPenaltyLogitsProcessor(
                float(options.repetition_penalty)
            )
            each = zip(streams, scores.split(1), strict=True)
            scores = torch.cat([penalty(torch.tensor([s.ids]).to(x.device), x) for s, x in each])
        if not options.temperature:
            return scores.argmax(dim=1).tolist()
        scores = (scores - scores.amax(dim=1, keepdim=True)) / options.temperature
        if options.top_k:
            scores = transformers.TopKLogitsWarper(options.top_k)(None, scores)
        weights = transformers.TopPLogitsWarper(options.top_p)(None, scores).exp()
        drawn = (w.multinomial(1, generator=s.draws) for s, w in zip(streams, weights, strict=True))
        return torch.cat(list(drawn)).tolist()


def _prompt_row(streams: list[_Stream]) -> MicroBatch:
    lengths = [len(stream.ids) for stream in streams]
    edges, ids = np.cumsum([0, *lengths]), np.concatenate([stream.ids for stream in streams])
    positions = np.concatenate(list(map(np.arange, lengths)))
    lanes, bounds = np.repeat([s.lane for s in streams], lengths), np.array([edges] * 2, np.int32)
    return _row(ids, positions, lanes, np.arange(len(ids)), bounds, edges[1:] - 1)


def _row(
    ids: np.ndarray,
    positions: np.ndarray,
    lanes: np.ndarray,
    keys: np.ndarray,
    bounds: np.ndarray,
    wanted: np.ndarray,
) -> MicroBatch:
    return MicroBatch(_NONE, ids[None], positions, _NONE, keys, bounds, wanted, _NONE, lanes, _NONE)

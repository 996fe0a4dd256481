"""Continues many prompts at once. All ranks keep the same books, and hear each round's tokens."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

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


@dataclass
class _Stream:
    index: int
    ids: list[int]
    lane: int
    draws: torch.Generator
    num_cached: int = 0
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

    def tokens(self, prompts: Sequence[list[int]]) -> Iterator[tuple[int, list[int], bool]]:
        """Whenever a prompt gains a token: its index, its new tokens, and whether it ends."""
        waiting, free = deque(enumerate(prompts)), list(range(self.num_lanes))
        active: list[_Stream] = []
        while waiting or active:
            while waiting and free:
                seed = (self.options.seed + self.num_started) % 2**64
                draws = torch.Generator().manual_seed(seed)
                index, ids = waiting.popleft()
                active.append(_Stream(index, list(ids), free.pop(), draws))
                self.num_started += 1
            with self.world.sentinel.watching(self.executor.doing):
                chosen = self._round(active)
            for stream in active.copy():
                stream.num_cached = len(stream.ids)
                stream.ids.append(token := chosen[stream.index])
                stream.new.append(token)
                is_full = len(stream.ids) == self.lane_tokens
                ends = token in self.end_tokens or len(stream.new) == self.options.max_new_tokens
                if ends or is_full:
                    active.remove(stream)
                    free.append(stream.lane)
                yield stream.index, stream.new, ends or is_full

    def _round(self, active: list[_Stream]) -> dict[int, int]:
        """Prompts fill several rows, which overlap on the stages. Single tokens are best in one."""
        lengths = [len(stream.ids) - stream.num_cached for stream in active]
        (rows,) = pack(lengths, self.executor.plan.largest_row, 1, np.inf)
        groups, logits = [[active[place] for place in row] for row in rows], dict[int, Tensor]()
        batches = list(map(self._row, groups))
        self.executor.run(batches, self.transfers, None, lambda i, x: logits.setdefault(i, x)[0, 0])
        own = {
            stream.index: self._choose(stream, line)
            for index, each in logits.items()
            for stream, line in zip(groups[index], each.cpu(), strict=True)
        }
        return next(filter(None, self.world.gather(own)))

    def _row(self, streams: list[_Stream]) -> MicroBatch:
        slots = [s.lane * self.lane_tokens + np.arange(len(s.ids)) for s in streams]
        own = np.concatenate([each[s.num_cached :] for each, s in zip(slots, streams, strict=True)])
        lengths = [(0, 0), *((len(s.ids) - s.num_cached, len(s.ids)) for s in streams)]
        bounds, unused = np.cumsum(lengths, axis=0, dtype=np.int32).T.copy(), np.arange(0)
        return MicroBatch(
            examples=unused,
            input_ids=np.concatenate([s.ids[s.num_cached :] for s in streams])[None],
            positions=own % self.lane_tokens,
            dropout_keys=unused,
            keys=np.concatenate(slots),
            bounds=bounds,
            supervised=bounds[0, 1:].astype(np.int64) - 1,
            targets=unused,
            picks=own,
            pick_bounds=unused,
        )

    def _choose(self, stream: _Stream, logits: Tensor) -> int:
        options, ids, scores = self.options, torch.tensor([stream.ids]), logits[None]
        penalty = transformers.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty))
        scores = penalty(ids, scores)
        if not options.temperature:
            return int(scores.argmax())
        scores = (scores - scores.max()) / options.temperature
        if options.top_k:
            scores = transformers.TopKLogitsWarper(options.top_k)(ids, scores)
        scores = transformers.TopPLogitsWarper(options.top_p)(ids, scores)
        return int(scores.softmax(dim=1).multinomial(1, generator=stream.draws))

"""The pipeline as a model for lm-eval, which runs on rank 0 and hands its requests to all ranks."""

import sys
from collections import defaultdict, deque
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any

import numpy as np
from lm_eval import simple_evaluate, utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from ..config import EvaluateOptions, GenerateOptions, words_of
from ..data.examples import Examples
from ..data.forms import IGNORED
from ..errors import UserError, first_line
from ..model.stages import Head, Judging
from .using import Pipeline

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}
"""The settings that a task may give, and their values if it does not."""


def run_tasks(pipeline: Pipeline, options: EvaluateOptions) -> dict[str, dict[str, float]]:
    """Each task's metrics, on rank 0."""
    world, found = pipeline.world, {}
    with world.agreeing():
        model = _Model(pipeline, options)
    with world.agreeing():
        if world.rank:
            call: Any
            while call := world.share(None):
                getattr(model, call[0])(*call[1:])
        else:
            found = _lead(model, options)
    return found


def _lead(model: "_Model", options: EvaluateOptions) -> dict[str, dict[str, float]]:
    settings = {"num_fewshot": options.num_fewshot, "limit": options.limit, "log_samples": False}
    try:
        with redirect_stdout(sys.stderr):
            results = simple_evaluate(model, tasks=words_of(options.tasks), **settings)["results"]
    except Exception as error:  # a task is a program, and may raise anything
        if model.is_busy:  # then the other ranks are not listening
            raise
        model.pipeline.world.share(None)
        raise UserError(f"tasks: {first_line(error)}") from None
    model.pipeline.world.share(None)
    return {
        task: {name.removesuffix(",none"): x for name, x in each.items() if isinstance(x, float)}
        for task, each in results.items()
    }


class _Model(TemplateLM):
    def __init__(self, pipeline: Pipeline, options: EvaluateOptions) -> None:
        super().__init__()
        self.pipeline, self.is_busy, self._seed = pipeline, False, options.seed
        self.tokenizer: Any = pipeline.model.source.tokenizer
        if self.tokenizer is None:
            raise UserError("tasks: the model has no tokenizer.")
        self._job = pipeline.job(options.max_length + 1)  # lm-eval does not count the last token
        self._window = self._job.options.max_length - 1

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @cached_property
    def prefix_token_id(self) -> Any:
        return self.eot_token_id if (bos := self.tokenizer.bos_token_id) is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Any:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        both = ([given + rest, [IGNORED] * len(given) + rest] for _, given, rest in requests)
        sequences = [np.array(each, np.int32)[:, -self._window - 1 :] for each in both]
        if max(each[0].max() for each in sequences) >= self._job.shape.vocabulary:
            raise UserError("a token is outside the model's vocabulary.")
        found = self._everywhere("judge", Examples.of(sequences))
        return [(-loss, not misses) for loss, misses in found.tolist()]

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(*request.args)
            for window in utils.get_rolling_token_windows(
                ids, self.prefix_token_id, self._window, 1
            ):
                owners.append(index)
                windows.append((None, *utils.make_disjoint_window(window)))
        values = [value for value, _ in self._loglikelihood_tokens(windows)]
        return list(np.bincount(owners, values, len(requests)).tolist())

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        alike, answers = defaultdict(list), dict[int, str]()
        for index, request in enumerate(requests):
            given = normalize_gen_kwargs(request.args[1])
            if (room := self._window - given["max_gen_toks"]) < 1:
                raise UserError(
                    f"answers of {given['max_gen_toks']} tokens need a larger max_length."
                )
            settings = _SAMPLING | {name: given[name] for name in _SAMPLING.keys() & given.keys()}
            settings["max_new_tokens"] = given["max_gen_toks"]
            if given.get("num_beams", 1) > 1:
                raise UserError("beam search is not supported.")
            prompt = self.tok_encode(request.args[0])[-room:] or [self.prefix_token_id]
            alike[tuple(settings.items())].append((index, prompt, given["until"]))
        for items, each in alike.items():
            indices, prompts, ends = zip(*each, strict=True)
            options = GenerateOptions(seed=self._seed, **dict(items))
            answers |= zip(indices, self._everywhere("answer", options, prompts, ends), strict=True)
        return [answers[index] for index in range(len(requests))]

    def judge(self, examples: Examples) -> np.ndarray:
        def wrap(layer: Any) -> Any:
            return Judging(layer) if isinstance(layer, Head) else layer

        return self.pipeline.scores(self._job, [examples], wrap)[0]

    def answer(self, options: GenerateOptions, prompts: Any, ends: list[list[str]]) -> list[str]:
        """Each answer stops before the first of its `ends`."""
        texts = [""] * len(prompts)

        def stops(index: int, new: list[int]) -> bool:
            whole = self.tokenizer.decode(new, skip_special_tokens=True)
            texts[index] = postprocess_generated_text(whole, ends[index], None)
            return texts[index] != whole

        end_tokens = {*self.pipeline.model.source.end_token_ids(), self.eot_token_id}
        generator = self.pipeline.generator(options, prompts, end_tokens)
        deque(generator.tokens(prompts, stops), maxlen=0)
        return texts

    def _everywhere(self, method: str, *arguments: Any) -> Any:
        self.pipeline.world.share((method, *arguments))
        self.is_busy = True
        found = getattr(self, method)(*arguments)
        self.is_busy = False
        return found

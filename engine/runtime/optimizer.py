"""From summed gradients to an update: token weighting, loss scaling, clipping, learning rate."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from ..config import Options, count_or_share
from ..kernels.formats import AdamW8bit
from ..kernels.host import mapped
from .pipeline import Engine

GROWTH_STEPS = 200
"""Good steps in a row after which float16's loss scale doubles."""


class Update(NamedTuple):
    loss: float
    grad_norm: float
    learning_rate: float
    factor: float
    """From the summed gradients to the mean, unscaled and clipped."""

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)


class Tied(NamedTuple):
    """Trained rows that the first and the last stage both hold."""

    own: nn.Parameter | None
    shape: tuple[int, ...]
    counts: bool
    """Whether this stage's copy is the one that counts towards the norm."""


def make_optimizer(
    parameters: Mapping[str, nn.Parameter], options: Options, offloaded: bool = False
) -> Optimizer | None:
    """With all its state in place, so that a trial step meets it. None with nothing to train.

    The update reads and writes offloaded state in host memory, once a step.
    """
    if not parameters:
        return None
    kinds: dict[str, Callable[..., Any]] = {
        "adamw": partial(AdamW, fused=True),
        "adamw_8bit": AdamW8bit,
        "sgd": partial(SGD, fused=True),
    }
    # As in peft's LoRA+, vectors go with the B matrices.
    is_fast = {p: "lora_B" in name or p.dim() == 1 for name, p in parameters.items()}
    groups = (
        {"params": [p for p in is_fast if is_fast[p] == fast], "ratio": ratio}
        for fast, ratio in ((False, 1), (True, options.loraplus_lr_ratio))
    )
    optimizer = kinds[options.optim](
        [group for group in groups if group["params"]], lr=0, weight_decay=options.weight_decay
    )
    places = (
        (group, parameter, number, index)
        for number, group in enumerate(optimizer.param_groups)
        for index, parameter in enumerate(group["params"])
    )
    for group, parameter, *indices in places:
        state = optimizer.state[parameter]
        if options.optim == "adamw_8bit":
            optimizer.init_state(group, parameter, *indices)
        elif options.optim == "adamw":
            state["step"] = parameter.new_zeros(())
            state |= {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        for name, value in state.items() if offloaded else ():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[name] = mapped(value, parameter.device)
    return optimizer


def learning_rate(options: Options, step: int, num_steps: int) -> float:
    """The rate of a step, which counts from 1. As in transformers, warm-up starts at 0."""
    curve, done = options.lr_scheduler_type, step - 1
    warmup = 0 if curve == "constant" else count_or_share(options.warmup_steps, num_steps)
    if done < warmup:
        return options.learning_rate * done / warmup
    progress = (done - warmup) / (num_steps - warmup)
    decayed = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return options.learning_rate * decayed.get(curve, 1)


class Updater:
    """Every rank sees the same loss and norm, so all clip, skip and rescale alike."""

    def __init__(
        self, engine: Engine, options: Options, num_steps: int, dtype: str, tied: Tied | None
    ) -> None:
        self._tied = tied
        self._engine, self._options, self._num_steps = engine, options, num_steps
        self._parameters = [p for p in engine.module.parameters() if p.requires_grad]
        self._scales_loss, self.num_good_steps = dtype == "float16", 0
        self.loss_scale = 1.0
        """Multiplies the summed loss, whose gradients are already far larger than a mean's."""

    def reduce(self, step: int, loss_sum: Tensor, weight: int) -> Update:
        """Changes no weight. `weight` counts the step's tokens or pairs, over all replicas."""
        engine, options = self._engine, self._options
        engine.average_gradients()
        gradients = self._gradients()
        if self._tied:
            own, shape, counts = self._tied
            shared: Any = torch.zeros(shape, device=loss_sum.device) if own is None else own.grad
            engine.sum_over_pipeline(shared)
            gradients = [each for each in gradients if counts or each is not shared]
        squares = nn.utils.get_total_norm(gradients).to(loss_sum.device).square()
        engine.sum_over_replicas(loss_sum)
        totals = torch.stack([loss_sum, squares.double()])
        engine.sum_over_pipeline(totals)
        loss, squared_norm = totals.tolist()

        factor = engine.dp_world_size / (weight * self.loss_scale)
        norm, rate = math.sqrt(squared_norm) * factor, learning_rate(options, step, self._num_steps)
        if options.max_grad_norm:
            factor *= min(1, options.max_grad_norm / (norm + 1e-6))
        return Update(loss / weight, norm, rate, factor)

    def apply(self, update: Update) -> None:
        engine = self._engine
        if (gradients := self._gradients()) and not update.skipped:
            torch._foreach_mul_(gradients, update.factor)
            for group in engine.optimizer.param_groups:
                group["lr"] = update.learning_rate * group["ratio"]
            engine.apply_gradients()
        for parameter in self._parameters:
            parameter.grad = None

        if self._scales_loss:
            self.num_good_steps = 0 if update.skipped else self.num_good_steps + 1
            if update.skipped:
                self.loss_scale /= 2
            elif self.num_good_steps % GROWTH_STEPS == 0:
                self.loss_scale *= 2

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters if p.grad is not None]

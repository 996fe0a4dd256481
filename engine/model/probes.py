"""Finds what a stock model does outside its layers, by running its own code around stand-ins."""

from copy import deepcopy
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

_SMALL, _LARGE = 2.0**-10, 2.0**30


class _DecoderOutput(dict[Any, Tensor]):
    """Has a last hidden state, and nothing under any other name."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self.get(name)

    def __missing__(self, key: Any) -> Tensor | None:
        return self["last_hidden_state"] if key == 0 else None


def logit_shaping(model: Any, decoder: nn.Module, head: Any) -> tuple[float, float]:
    """Logits are taken to be cap x tanh(scale x the head's output / cap)."""
    ones = torch.ones(1, 1, head.weight.shape[1], dtype=torch.float64)
    probe, output = ones.new_tensor([_SMALL, _LARGE]), _DecoderOutput(last_hidden_state=ones)
    with (
        patch.object(decoder, "forward", lambda *_, **__: output),
        patch.object(model.base_model, "forward", lambda *_, **__: output),
        patch.object(head, "forward", lambda hidden: hidden[..., :1] * probe),
    ):
        small, large = model(inputs_embeds=ones, use_cache=False).logits.flatten().tolist()
    scale = float(f"{small / _SMALL:.7g}")
    return scale, large if large < scale * _LARGE / 2 else 0.0


class _Arrived(Exception):
    pass


class _FirstLayer(nn.Module):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> None:
        raise _Arrived(hidden_states)


class _Absent(nn.Module):
    def forward(self, *_: Any, **__: Any) -> None:
        return None


class Entry(nn.Module):
    """The stock decoder up to its first layer: the embedding, with its scale or its positions."""

    def __init__(self, decoder: Any, layers: nn.Module, unused: list[nn.Module | None]) -> None:
        super().__init__()
        stand_ins: dict[int, Any] = {
            id(module): _Absent() for module in unused if module is not None
        }
        stand_ins |= {
            id(layers): nn.ModuleList([_FirstLayer()]),
            id(decoder.config): decoder.config,
        }
        self.decoder = deepcopy(decoder, stand_ins)

    def forward(self, input_ids: Tensor, positions: Tensor) -> Any:
        try:
            self.decoder(input_ids=input_ids, position_ids=positions[None], use_cache=False)
        except _Arrived as arrived:
            return arrived.args[0]
        raise AssertionError("the stock decoder never called its first layer")

"""The stock model without weights, and where its parts are."""

from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from ..errors import UserError, first_line
from .attention import ATTENTION
from .probes import logit_shaping

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Linear layers that read the same input, in the order that the stock layer calls them."""
SUITS_FP8 = ("gate_proj", "gate_up_proj")
"""The stacks that run in FP8 forward. Outliers in the others' inputs magnify its rounding."""
COMPILED = (
    "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gptj",
    "mixtral", "qwen3_moe",
)  # fmt: skip
"""The families whose layers are known to compile whole. Others run as plain torch."""
EXPERT_MATRICES = ("gate_up_proj", "down_proj")
_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "norm_f")
_NOISE = ("dropout", "pdrop", "layerdrop", "jitter_noise")


class Architecture:
    """A skeleton on the meta device. Parts are named by their path in the stock causal-LM model."""

    def __init__(self, config: PreTrainedConfig, max_length: int, dtype: torch.dtype) -> None:
        self.max_length, self.dtype, self.family = max_length, dtype, config.model_type
        if (
            getattr(config, "is_encoder_decoder", False)
            or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise self.refusal("it is not a decoder-only language model")
        try:
            self._find_parts(_skeleton(without_noise(config), dtype))
        except UserError:
            raise
        except Exception as error:  # a family's own code may raise anything
            reason = f"it cannot be built in stages ({first_line(error)})"
            if error.args == (ATTENTION,):  # it looks its attention up in a table of its own
                reason = "its attention cannot be replaced in this version of transformers"
            raise self.refusal(reason) from None

    def _find_parts(self, skeleton: Any) -> None:
        self.skeleton = skeleton
        self.config = self.skeleton.config.get_text_config()
        self.num_layers: int = self.config.num_hidden_layers
        self.tied: bool = getattr(self.skeleton.config, "tie_word_embeddings", False)

        paths = {module: path for path, module in self.skeleton.named_modules()}
        self.embedding = paths[self.skeleton.get_input_embeddings()]
        self.head = paths.get(self.skeleton.get_output_embeddings(), "")
        self.decoder = self.embedding.rpartition(".")[0]
        """What holds the embedding, the layers and the final norm."""
        children = dict(self.part(self.decoder).named_children())
        lists = [name for name, child in children.items() if isinstance(child, nn.ModuleList)]
        if len(lists) != 1 or len(children[lists[0]]) != self.num_layers or not self.head:
            raise self.refusal("it is not an embedding, one list of decoder layers and a head")
        self.layers = f"{self.decoder}.{lists[0]}"
        self.norm = next((f"{self.decoder}.{name}" for name in _NORMS if name in children), None)
        self.rotary: nn.Module | None = children.get("rotary_emb")
        self._check()

    def refusal(self, reason: str) -> UserError:
        return UserError(f"model_name_or_path: this {self.family} model cannot be used: {reason}.")

    def layer(self, index: int) -> str:
        return f"{self.layers}.{index}"

    def parts(self) -> list[str]:
        """The embedding, each decoder layer, and the head."""
        return [self.embedding, *map(self.layer, range(self.num_layers)), self.head]

    def part(self, path: str) -> Any:
        return self.skeleton.get_submodule(path)

    def linears(self, index: int) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of a decoder layer's linear layers, by full path."""
        modules = self.part(self.layer(index)).named_modules(prefix=self.layer(index))
        return {
            path: tuple(module.weight.shape)[:: -1 if self.is_transposed(path) else 1]
            for path, module in modules
            if type(module) in (nn.Linear, Conv1D)
        }

    def experts(self, index: int) -> dict[str, tuple[int, int, int]]:
        """The experts, outputs and inputs of each of a decoder layer's matrices of experts."""
        named = self.part(self.layer(index)).named_parameters(self.layer(index))
        suffixes = tuple(f".experts.{name}" for name in EXPERT_MATRICES)
        return {path: tuple(weight.shape) for path, weight in named if path.endswith(suffixes)}

    def is_transposed(self, path: str) -> bool:
        return isinstance(self.part(path), Conv1D)

    def stacks(self, index: int) -> list[list[str]]:
        """The same paths, with siblings grouped."""
        linears = self.linears(index)
        groups = {path: [path] for path in linears}
        for parent in {path.rpartition(".")[0] for path in linears}:
            for paths in ([f"{parent}.{name}" for name in names] for names in SIBLINGS):
                if groups.keys() >= set(paths) and len({linears[path][1] for path in paths}) == 1:
                    groups = {k: v for k, v in groups.items() if k not in paths[1:]} | {
                        paths[0]: paths
                    }
        return list(groups.values())

    @property
    def num_weights(self) -> int:
        """Of the language model."""
        head = (
            p
            for name, p in self.part(self.head).named_parameters()
            if name == "bias" or not self.tied
        )
        return int(sum(each.numel() for each in (*self.part(self.decoder).parameters(), *head)))

    @property
    def head_dim(self) -> int:
        found = getattr(self.config, "head_dim", None)
        return int(found or self.config.hidden_size // self.config.num_attention_heads)

    @cached_property
    def logit_shaping(self) -> tuple[float, float]:
        """The scale and the soft cap, 0 for none, that the stock model gives the head's output."""
        return logit_shaping(self.skeleton, self.part(self.decoder), self.part(self.head))

    def _check(self) -> None:
        if self.config is not self.skeleton.config and self.family != "gemma3":
            raise self.refusal("of multimodal models, only Gemma 3's text part is supported")
        for path, module in self.part(self.layers).named_modules():
            names = tuple(name for name, _ in module.named_parameters(recurse=False))
            if path.endswith("experts") and names not in ((), EXPERT_MATRICES):
                raise self.refusal(f"its experts have {', '.join(names)}, which is not supported")
        positions = getattr(self.config, "max_position_embeddings", None)
        if positions and not hasattr(self.rotary, "rope_type"):  # positions come from a table
            self.max_length = min(self.max_length, positions)


def _skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Its buffers, such as RoPE's frequencies, get their values as in `from_pretrained`."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation=ATTENTION, dtype=dtype)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        module._is_hf_initialized = not any(True for _ in module.buffers())
    model.initialize_weights()
    return model


def without_noise(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy with the model's own dropout off: a frozen model is trained as it will be used."""
    config = deepcopy(config)
    for name, value in vars(text := config.get_text_config()).items():
        if name.endswith(_NOISE) and isinstance(value, float):
            setattr(text, name, 0.0)
    return config

"""Model shapes and synthetic rows for the benchmarks."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from engine.config import Options
from engine.data.dataset import prepare, stored_rows

# layers, hidden, MLP, heads, key heads, vocabulary
SHAPES = {
    "70b": (80, 8192, 28672, 64, 8, 128256),
    "70b-slice": (4, 8192, 28672, 64, 8, 128256),
    "30b": (60, 6656, 17920, 52, 52, 32000),
    "13b": (40, 5120, 13824, 40, 40, 32000),
    "7b": (32, 4096, 11008, 32, 32, 32000),
    "8b": (32, 4096, 14336, 32, 8, 128256),
    "8b-slice": (8, 4096, 14336, 32, 8, 128256),
    "wide-vocabulary": (42, 3584, 14336, 28, 7, 256000),
    "1b": (16, 2048, 8192, 32, 8, 128256),
    "mistral-slice": (8, 4096, 14336, 32, 8, 32768),
    "qwen3-slice": (8, 4096, 12288, 32, 8, 151936),
    "gemma2-slice": (8, 3584, 14336, 16, 8, 256000),
    "mixtral-slice": (8, 4096, 14336, 32, 8, 32000),
    "qwen3_moe": (48, 2048, 6144, 32, 4, 151936),
    "qwen3_moe-slice": (4, 2048, 6144, 32, 4, 151936),
    "tiny": (4, 64, 128, 4, 2, 256),
    "small": (16, 512, 1536, 8, 4, 2048),
    "heavy-head": (8, 512, 1536, 8, 4, 20000),
}
FAMILIES: dict[str, dict[str, Any]] = {
    "mistral": {},
    "qwen3": {},
    "gemma2": {"head_dim": 256},
    "mixtral": {},
    "qwen3_moe": {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768},
}
"""Mistral 7B, Qwen3 8B, Gemma 2 9B, Mixtral 8x7B and Qwen3 30B-A3B. The rest are Llamas."""


def stored_as(method: str, bits: int) -> dict[str, Any]:
    """The config's entry for GPTQ or AWQ. Random GPTQ weights are in act-order."""
    return {"quantization_config": {"quant_method": method, "bits": bits, "group_size": 128}}


def write_config(folder: Path, shape: str, **changes: Any) -> Path:
    """A model folder that holds only config.json, which is enough for random_weights."""
    keys = (
        "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
        "num_key_value_heads", "vocab_size",
    )  # fmt: skip
    family = name if (name := shape.removesuffix("-slice")) in FAMILIES else "llama"
    settings = dict(zip(keys, SHAPES[shape], strict=True)) | FAMILIES.get(family, {}) | changes
    config = AutoConfig.for_model(
        family, max_position_embeddings=16384, dtype="bfloat16", **settings
    )
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(folder)
    return folder


def write_checkpoint(folder: Path, shape: str, device: str, **changes: Any) -> Path:
    """A whole model with random weights and a token tokenizer, for trainers that need files."""
    config = AutoConfig.from_pretrained(write_config(folder, shape, **changes))
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    words = models.WordLevel({word: i for i, word in enumerate(special.values())}, "<unk>")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special).save_pretrained(folder)
    return folder


def checkpoint_in(models: Path, shape: str) -> Path:
    """The shape's checkpoint in a folder of them, written on the GPU if it is not there yet."""
    if not (models / shape / "tokenizer.json").exists():
        write_checkpoint(models / shape, shape, "cuda")
        torch.cuda.empty_cache()
    return models / shape


def write_rows(file: Path, num_rows: int, length: int, shape: str) -> Path:
    """Tokenised rows of random ids, every token supervised."""
    draw, ids = random.Random(0), range(4, SHAPES[shape][-1])
    return write_jsonl(file, ({"input_ids": draw.choices(ids, k=length)} for _ in range(num_rows)))


def tokenise(data: Path, tokenizer_name: str, file: Path, num_rows: int, length: int) -> Path:
    """The first examples of a real file as tokenised rows, so that all trainers get the same."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    options = Options(dataset_name=str(data), max_length=length)
    examples = prepare(stored_rows(options), tokenizer, len(tokenizer), options).train
    first = (examples[index].tolist() for index in range(min(num_rows, len(examples))))
    return write_jsonl(file, ({"input_ids": ids, "labels": labels} for ids, labels in first))


def write_jsonl(file: Path, rows: Iterable[dict[str, Any]]) -> Path:
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file

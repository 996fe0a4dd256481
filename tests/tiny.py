"""A tiny Llama, an adapter for it, and rows to train it on."""

import json
import random
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

VOCABULARY = 211
LENGTHS = (7, 64, 13, 200, 3, 31, 90, 5, 48, 22, 17, 2)


def write_model(folder, tied=False, **changes):
    """Five layers, in several shards. The untied one has biases and scaled RoPE as well."""
    scaled = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.08,
        "tie_word_embeddings": tied,
    } | ({} if tied else {"attention_bias": True, "rope_parameters": scaled})
    return write_random(folder, LlamaConfig(**settings | changes))


def write_family(folder, family, **changes):
    """Three layers. Windows, where the family has them, are shorter than most rows."""
    known = AutoConfig.for_model(family).to_dict()
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.08, "max_position_embeddings": 256}
    optional = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16, "rotary_dim": 8}
    optional |= {"sliding_window": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    optional |= {name: 0.0 for name in known if name.endswith(("pdrop", "dropout"))}
    settings = sizes | {name: value for name, value in optional.items() if name in known}
    return write_random(folder, AutoConfig.for_model(family, **settings | changes))


def write_random(folder, config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start at 1 and biases at 0, which would hide a mix-up
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder, max_shard_size="200KB")
    return folder


def write_adapter(folder, model, a_gain=1, b_size=0.03, moved=0, **changes):
    """B is not zero, so that every matrix has a gradient from the first step."""
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | changes
    torch.manual_seed(1)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, b_size)
        elif "lora_A" in name:
            parameter.data *= a_gain
        elif parameter.requires_grad:
            parameter.data += moved * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return folder


def write_rows(file, lengths=LENGTHS):
    """Tokenised rows; all but every third start with an unsupervised prompt."""
    draw, rows = random.Random(0), []
    for index, length in enumerate(lengths):
        ids = draw.choices(range(VOCABULARY), k=length)
        prompt = draw.randrange(length) if index % 3 else 0
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return write_lines(file, rows)


def write_alike_rows(file, prefix=40):
    """Two families that share supervised prefixes; a twin, a prefix of another, and a stranger."""
    draw = random.Random(0)
    stems = [draw.choices(range(VOCABULARY), k=count) for count in (prefix, prefix // 2)]
    each = [stems[i % 2] + draw.choices(range(VOCABULARY), k=3 + 2 * i) for i in range(9)]
    each = [each[0], each[2][:-2], [5, 6, 7], *each]
    rows = [
        {"input_ids": ids, "labels": [-100] * (4 * (i % 3)) + ids[4 * (i % 3) :]}
        for i, ids in enumerate(each)
    ]
    rows[2]["labels"] = rows[2]["input_ids"]
    return write_lines(file, rows)


def write_pairs(file):
    draw = partial(random.Random(0).choices, range(VOCABULARY))
    sizes = {"prompt_ids": 60, "chosen_ids": 9, "rejected_ids": 14}
    return write_lines(file, [{k: draw(k=n + i) for k, n in sizes.items()} for i in range(6)])


def write_lines(file, rows):
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file

"""The reference: stock transformers + peft + bitsandbytes in one process, an example at a time."""

import json
from functools import cache
from itertools import chain

import numpy as np
import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, get_scheduler
from transformers.pytorch_utils import Conv1D

from benchmarks.ranks import metrics
from engine.data.micro_batches import dropout_keys
from engine.kernels.dropout import dropout
from engine.kernels.formats import AdamW8bit, bnb
from engine.model.source import seeded


def round_(matrix, quantization):
    if quantization == "int8":
        values, row_max, _ = bnb.int8_vectorwise_quant(matrix.half().contiguous())
        matrix.copy_(bnb.int8_vectorwise_dequant(values, row_max))
    else:
        stored = bnb.quantize_4bit(matrix, compress_statistics=True, quant_type=quantization)
        matrix.copy_(bnb.dequantize_4bit(*stored))


def load(model, adapter, quantization, dtype=torch.float32, device="cpu"):
    is_capped = getattr(AutoConfig.from_pretrained(model), "attn_logit_softcapping", None)
    settings = {"attn_implementation": "eager"} if is_capped else {}  # sdpa would leave the cap out
    if quantization in ("nf4", "fp4"):
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, device_map=device, **settings)
    for module in base.get_decoder().modules():
        module.support_avx512bf16_for_cpu = False  # its repacking would cut the gradient
        # Stock int8 also rounds activations, by what shares their batch: use its weights only.
        if quantization == "int8" and isinstance(module, nn.Linear | Conv1D):
            round_(
                module.weight.data.T if isinstance(module, Conv1D) else module.weight.data, "int8"
            )
    for name, experts in base.named_parameters():
        # Stock leaves experts as they are, so it gets our dequantized ones.
        for matrix in experts.data if ".experts." in name and quantization != "none" else ():
            round_(matrix, quantization)
    return PeftModel.from_pretrained(base, adapter, is_trainable=True)


def summed_loss(model, row):
    ids, labels = (torch.tensor(row[key], device=model.device) for key in ("input_ids", "labels"))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    return nn.functional.cross_entropy(logits, labels[1:], reduction="sum")


def sides(pair):
    prompt, answers = pair["prompt_ids"], (pair["chosen_ids"], pair["rejected_ids"])
    return [{"input_ids": prompt + a, "labels": [-100] * len(prompt) + a} for a in answers]


def num_supervised(rows):
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def mean_loss(model, rows):
    with torch.no_grad():
        return sum(summed_loss(model.eval(), row).item() for row in rows) / num_supervised(rows)


@cache
def train(
    model_name_or_path, init_adapter, dataset_name, quantization, dtype, batch_size, max_steps,
    optim, learning_rate, lr_scheduler_type, warmup_steps, weight_decay, max_grad_norm,
    device="cpu", before_example=None, ratio=1,
):  # fmt: skip
    """Each step's metrics, and the final adapter."""
    model = load(
        model_name_or_path, init_adapter, quantization, getattr(torch, dtype), device
    ).train()
    rows = [json.loads(line) for line in dataset_name.read_text().splitlines()]
    are_pairs = "chosen_ids" in rows[0]
    rows = [sides(row) if are_pairs else [row] for row in rows]
    with torch.no_grad():
        for side in chain(*rows) if are_pairs else ():
            side["reference"] = summed_loss(model.eval(), side)
    model.train()
    parameters = [p for p in model.parameters() if p.requires_grad]
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "adamw_8bit": AdamW8bit}[optim]
    optimizer = kind(parameters, lr=learning_rate, weight_decay=weight_decay)
    if ratio != 1:
        optimizer = create_loraplus_optimizer(
            model, kind, lr=learning_rate, loraplus_lr_ratio=ratio
        )
    scheduler = get_scheduler(lr_scheduler_type, optimizer, warmup_steps, max_steps)
    starts, lines = range(0, len(rows), batch_size), []
    for step in range(max_steps):
        start = starts[step % len(starts)]
        batch, total = rows[start : start + batch_size], 0
        for row in batch:
            losses = []
            for side in row:
                if before_example:
                    before_example(model, step + 1, side)
                losses.append(summed_loss(model, side) - side.get("reference", 0))
            loss = losses[0] / num_supervised(chain(*batch))
            if are_pairs:
                loss = -nn.functional.logsigmoid(0.1 * (losses[1] - losses[0])) / len(batch)
            loss.backward()
            total += loss.item()
        norm = nn.utils.clip_grad_norm_(parameters, max_grad_norm or float("inf")).item()
        tokens, rate = (
            sum(len(row["input_ids"]) for row in chain(*batch)),
            scheduler.get_last_lr()[0],
        )
        lines.append(
            {"loss": total, "grad_norm": norm, "learning_rate": rate, "num_tokens": tokens}
        )
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return lines, {name: t.cpu() for name, t in get_peft_model_state_dict(model).items()}


def train_like(options, **changes):
    names = train.__wrapped__.__code__.co_varnames[:13]
    return train(**{name: options[name] for name in names} | changes)


def saved(folder):
    return load_file(folder / "adapter_model.safetensors")


def update_errors(options, found, expected):
    """For each tensor, the distance between the two updates, relative to the expected one."""
    start = saved(options["init_adapter"])
    for twin in [name for name in start if "lm_head.token_adapter" in name and name not in found]:
        # peft stores a tied head's rows again, but needs only the embedding's.
        start, expected = (
            {k: v for k, v in each.items() if k != twin} for each in (start, expected)
        )
    assert found.keys() == expected.keys() == start.keys()
    return {
        name: ((found[name] - expected[name]).norm() / (expected[name] - start[name]).norm()).item()
        for name in start
    }


def update_cosine(options, **changes):
    """Between the finished run's whole update and the oracle's."""
    start = saved(options["init_adapter"])
    found, expected = (
        torch.cat([(tensors[name] - start[name]).flatten() for name in start]).double()
        for tensors in (saved(options["output_dir"]), train_like(options, **changes)[1])
    )
    return torch.cosine_similarity(found, expected, dim=0).item()


def assert_matches(options, tolerance=1e-3, **changes):
    """The finished run in `options["output_dir"]` has the oracle's metrics and every update."""
    lines, expected = train_like(options, **changes)
    found = [line for line in metrics(options["output_dir"]) if "loss" in line]
    assert [line["step"] for line in found] == list(range(1, len(lines) + 1))
    for ours, theirs in zip(found, lines, strict=True):
        for key, value in theirs.items():
            assert abs(ours[key] - value) <= tolerance * value, (key, ours, theirs)
    errors = update_errors(options, saved(options["output_dir"]), expected)
    assert all(error < tolerance for error in errors.values()), errors


class SameMasks(torch.nn.Module):
    """Stands in for peft's dropout, with the masks that stagetune draws."""

    def __init__(self, path, step, example):
        super().__init__()
        self.path, self.step, self.example = path, step, example

    def forward(self, x):
        tokens = torch.from_numpy(dropout_keys(42, self.step, np.array(self.example["input_ids"])))
        channels = torch.empty(x.shape[2], dtype=torch.int32)
        channels.random_(-(2**31), 2**31, generator=seeded(self.path, 42, channels.device))
        return dropout(x[0], tokens.to(x.device), channels.to(x.device), 0.2)[None]


def use_same_masks(model, step, example):
    for path, module in model.base_model.model.named_modules():
        if hasattr(module, "lora_dropout"):
            module.lora_dropout["default"] = SameMasks(path, step, example)


def held_out(num_rows, count):
    return np.random.default_rng(42).permutation(num_rows)[:count]


def assert_validation_matches(options, tolerance, device="cpu"):
    """The run's last line is the loss that stock peft gives its saved adapter on held-out rows."""
    rows = [json.loads(line) for line in options["dataset_name"].read_text().splitlines()]
    held = held_out(len(rows), options["val_set_size"])
    model = load(options["model_name_or_path"], options["output_dir"], "nf4", device=device)
    expected = pytest.approx(mean_loss(model, [rows[index] for index in held]), tolerance)
    assert metrics(options["output_dir"])[-1] == {
        "step": options["max_steps"],
        "eval_loss": expected,
    }

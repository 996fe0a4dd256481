"""`merge` makes a stock model of a base and an adapter; `export` makes the adapter a plain LoRA."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from ..config import MergeOptions, UseOptions
from ..disk import check_room
from ..errors import UserError
from ..model.adapter_config import CONFIG_FILE, WEIGHTS_FILE
from ..model.source import MERGED_KEY
from ..reporting.progress import open_console, working
from ..storage.files import save_arrays, whole, writing
from ..storage.merging import is_untied, merged_tensors, write_shards
from .job import Job
from .using import run_file, source_of, trained_in, with_runs_base

COPIED = (
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "chat_template.json", "chat_template.jinja",
    "generation_config.json", "preprocessor_config.json", "processor_config.json",
)  # fmt: skip


def merge(options: MergeOptions) -> None:
    job, output = _open(options, "merged")
    weights, console, model = job.weights, open_console(), job.architecture
    assert weights
    config = json.loads(Path(str(job.source.find("config.json"))).read_bytes())
    stored = config.pop("torch_dtype", None), config.get("dtype")
    usual = "float16" if "float16" in stored else "bfloat16"
    name = usual if options.dtype == "auto" else options.dtype
    dtype = getattr(torch, name)
    loader = job.loader(torch.device("cuda" if torch.cuda.is_available() else "cpu"), weights)
    config.pop("quantization_config", None)
    config["dtype"] = name
    if job.quantization != "none":
        config[MERGED_KEY] = job.quantization
    for each in filter(None, (config, config.get("text_config"))) if is_untied(loader) else ():
        each["tie_word_embeddings"] = False

    needed = (
        model.skeleton.num_parameters() * dtype.itemsize + is_untied(loader) * job.shape.table_bytes
    )
    check_room(output, needed, "The merged model needs", "Free some, or choose another output.")
    job.source.check_room(weights.stored.values())
    with (
        whole(output) as folder,
        working(console, "Merging", model.num_layers) as loader.after_layer,
    ):
        folder.mkdir()
        write_shards(folder, merged_tensors(loader, dtype))
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        for each in COPIED:
            trained = each == "chat_template.jinja" and run_file(options.adapter, each)
            if file := trained or job.source.find(each):
                shutil.copyfile(file, folder / each)
    into = (
        "its original weights" if job.quantization == "none" else f"its {job.quantization} weights"
    )
    console.print(f"The model is in {output}: {job.source.name}, with the adapter in {into}.")
    if job.quantization != "none":
        console.print(
            "Keep it in 16 bits: quantizing can round the adapter away. For a model that you will "
            "quantize, use --merge_into original."
        )


def export(options: MergeOptions) -> None:
    """Every layer gets the largest rank, and B takes in the scale."""
    job, output = _open(options, "exported")
    adapters = job.adapters
    if reason := adapters.why_merge():
        raise UserError(f"{options.adapter} has {reason}, which plain LoRA cannot hold. Merge it.")
    rank = max(target.rank for target in adapters.targets.values())
    arrays: dict[str, np.ndarray] = {}
    for path, target in adapters.targets.items():
        a, b, more = adapters.initial(path, "a"), adapters.initial(path, "b"), rank - target.rank
        both = {
            "a": functional.pad(a, (0, 0, 0, more)),
            "b": functional.pad(b * target.scale, (0, more)),
        }
        arrays |= {target.name(k): v.numpy() for k, v in both.items()}
    plain = {"use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    adapters.config = replace(adapters.config, r=rank, lora_alpha=rank, **plain)
    with whole(output) as folder:
        folder.mkdir()
        save_arrays(folder / WEIGHTS_FILE, arrays)
        (folder / CONFIG_FILE).write_text(adapters.config_text(job.source))
    open_console().print(f"The plain LoRA adapter is in {output}")


def _open(options: MergeOptions, default_name: str) -> tuple[Job, Path]:
    if not options.adapter:
        raise UserError(
            "Name a run, a checkpoint or a peft adapter, as in: stagetune merge runs/mine"
        )
    given = {"adapter": options.adapter, "model_name_or_path": options.base}
    trained = trained_in(options.adapter) if options.merge_into == "dequantized" else None
    quantization = options.quantization if options.merge_into == "dequantized" else None
    given["quantization"] = quantization or (None if trained else "none")
    use = UseOptions(**with_runs_base(given))
    output = Path(options.output or Path(options.adapter, default_name)).expanduser().absolute()
    with writing(output):
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise UserError(f"output: {output} is there already. Choose another, or remove it.")
    if not options.output and Path(options.adapter).absolute().name.startswith("checkpoint-"):
        # Inside the checkpoint, it would be pruned with it.
        return _open(
            replace(options, output=f"{output.parents[1]}/{default_name}-{output.parent.name}"), ""
        )
    # Training rounds the weights to its type before it quantizes them.
    dtype = trained.dtype if trained else "float32"
    job = Job(use, 1, dtype, None, source=source_of(use), adapter_option="adapter")
    if options.merge_into == "original" and job.quantization != "none":
        raise UserError(
            f"merge_into: {job.source.name} is quantized. Name its original with --base."
        )
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    return job, output

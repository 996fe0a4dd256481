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
from ..model.source import MERGED_KEY, Source
from ..reporting.progress import open_console, working
from ..storage.files import save_arrays, whole, writing
from ..storage.merging import fractional_settings, is_untied, merged_tensors, write_shards
from .inputs import run_file, trained_in, with_runs_base
from .job import Job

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
    config["dtype"], stays_quantized = name, options.merge_into == "zero_points"
    if stays_quantized:
        config["quantization_config"] = fractional_settings(loader, job.source.quantization)
    elif job.quantization != "none":
        config[MERGED_KEY] = job.quantization
    config.get("text_config", config)["vocab_size"] = model.config.vocab_size
    for each in filter(None, (config, config.get("text_config"))) if is_untied(loader) else ():
        each["tie_word_embeddings"] = False

    needed = model.skeleton.num_parameters() * dtype.itemsize
    needed += is_untied(loader) * job.shape.table_bytes
    if stays_quantized:
        needed = 2 * (model.num_layers * job.shape.layer_bytes + job.shape.table_bytes)
    check_room(output, needed, "The merged model needs", "Free some, or choose another output.")
    job.source.check_room(weights.stored.values())
    with (
        whole(output) as folder,
        working(console, "Merging", model.num_layers) as loader.after_layer,
    ):
        folder.mkdir()
        write_shards(folder, merged_tensors(loader, dtype, stays_quantized))
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        _copy_tokenizer(job, folder)
    into = f"its {'original' if job.quantization == 'none' else job.quantization} weights"
    into = "its zero points, which only stagetune reads" if stays_quantized else into
    console.print(f"The model is in {output}: {job.source.name}, with the adapter in {into}.")
    if MERGED_KEY in config:
        console.print(
            "Keep it in 16 bits: quantizing can round the adapter away. For a model that you will "
            "quantize, use --merge_into original."
        )


def _copy_tokenizer(job: Job, folder: Path) -> None:
    """The base's files, with the run's chat template and any tokens that it added."""
    source = job.source
    for name in COPIED:
        trained = name == "chat_template.jinja" and run_file(str(job.adapters.folder), name)
        if file := trained or source.find(name):
            shutil.copyfile(file, folder / name)
    if (job.adapters.rows or source.added_ids) and (own := source.tokenizer) is not None:
        base = Source(source.name, source.revision, source.trust_remote_code).tokenizer
        if base is None or own.get_added_vocab().keys() - base.get_added_vocab().keys():
            own.save_pretrained(folder)


def export(options: MergeOptions) -> None:
    """Every layer gets the largest rank, and B takes in the scale."""
    job, output = _open(options, "exported")
    adapters = job.adapters
    if reason := adapters.why_merge():
        raise UserError(f"{options.adapter} has {reason}, which plain LoRA cannot hold. Merge it.")
    rank = max(target.rank for target in adapters.targets.values())
    arrays: dict[str, np.ndarray] = {}
    for path, target in adapters.targets.items():
        (a, b), more = adapters.matrices(path), rank - target.rank
        both = {
            "a": functional.pad(a, (0, 0, 0, more)),
            "b": functional.pad(b, (0, more)),
        }
        arrays |= {target.name(k): v.numpy() for k, v in both.items()}
    plain = {"use_rslora": False, "use_qalora": False, "rank_pattern": {}, "alpha_pattern": {}}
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
    adapter = Path(options.adapter).expanduser().absolute()
    output = adapter / default_name
    if adapter.name.startswith("checkpoint-"):  # inside it, the model would be pruned with it
        output = adapter.with_name(f"{default_name}-{adapter.name}")
    output = Path(options.output or output).expanduser().absolute()
    with writing(output):
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise UserError(f"output: {output} is there already. Choose another, or remove it.")
    # Training rounds the weights to its type before it quantizes them.
    job = Job(use, 1, trained.dtype if trained else "float32", None)
    if options.merge_into == "original" and job.quantization != "none":
        raise UserError(
            f"merge_into: {job.source.name} is quantized. Name its original with --base."
        )
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    return job, output

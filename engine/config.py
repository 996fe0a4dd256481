"""Every option, typed and documented once, for the help text and the option reference."""

import math
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from .errors import UserError

Schedule = Literal["auto", "naive", "gpipe", "1f1b", "interleaved", "v"]
LearningRateCurve = Literal["cosine", "linear", "constant", "constant_with_warmup"]

DEFAULT_BATCH_SIZE = 32
MOST_WEIGHT = 1000
TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio")
HEAD_CHUNK_TOKENS = 1024
"""The tokens whose logits the head holds at once, and which the planner makes room for."""
HEAD_SLICE_ROWS = 8192
"""The rows of an offloaded head that are on the card at once."""
EXPANDED_EXPERTS_BYTES = 2**28
"""The experts' matrices that are expanded at once, unless a single one is larger."""
COLUMNS = frozenset(
    {"instruction", "input", "output", "messages", "conversations", "system", "tools", "prompt",
     "completion", "text", "input_ids", "labels", "attention_mask", "chosen", "rejected",
     "prompt_ids", "chosen_ids", "rejected_ids"}
)  # fmt: skip
"""Every column that some form of row reads."""
_WORD_LISTS = (
    "lora_target_modules", "layers_to_transform", "modules_to_save", "trainable_token_indices",
    "report_to",
)  # fmt: skip
_JSON_HELP = "Print only JSON: one object, or a line for each example or prompt."


def _option(group: str, default: Any, text: str, least: float | None = None) -> Any:
    metadata = {"group": group, "help": text, "least": least}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass
class Options:
    """The options of `train`. They mean the same in every other command."""

    model_name_or_path: str | None = _option(
        "Inputs", None, "A folder or a Hub name of a decoder-only language model.")
    model_revision: str | None = _option(
        "Inputs", None, "The Hub branch, tag or commit of the model.")
    dataset_name: str | None = _option(
        "Inputs", None, "A JSON, JSON Lines, CSV, TSV, Parquet or text file, a folder of them, or "
        "a Hub name.")
    dataset_mix: list[str] = _option(
        "Inputs", [], "More data sets, or all of them, as NAME=WEIGHT. An epoch visits a row of "
        "weight 2 twice, and half of the rows of weight 0.5.")
    dataset_config: str | None = _option("Inputs", None, "The config of a Hub data set.")
    dataset_train_split: str = _option("Inputs", "train", "The split of a Hub data set.")
    dataset_columns: list[str] = _option(
        "Inputs", [], "Your names for columns, such as prompt=question completion=answer.")
    validation_file: str | None = _option(
        "Inputs", None, "A file or folder of rows to validate on, in place of val_set_size.")
    output_dir: str | None = _option(
        "Inputs", None, "Where the run is written; runs/MODEL-DATASET if not given.")
    trust_remote_code: bool = _option(
        "Inputs", False, "Run tokenizer code that comes with the model.")

    quantization: Literal["nf4", "fp4", "int8", "none"] | None = _option(
        "Weights", None, "How the decoder layers' frozen matrices are stored: nf4, or none for a "
        "model merged into dequantized weights. A quantized checkpoint keeps its own format.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option(
        "Weights", "auto", "The type of activations and matmuls. auto is bfloat16, or float16 "
        "where a card lacks it, or float32 on the CPU.")
    matmul: Literal["exact", "fp8", "int8"] = _option(
        "Weights", "exact", "The type of the frozen matmuls in training. 8 bits are faster, and "
        "change the result slightly. int8 needs an RTX 30 or later, fp8 an RTX 40 or later.")
    random_weights: bool = _option(
        "Weights", False, "Build the model from config.json alone, to time it. Saves no adapter.")

    lora_r: int = _option("Adapter", 16, "The adapters' rank.", least=1)
    lora_alpha: float = _option(
        "Adapter", 32, "An adapter's output is scaled by lora_alpha / lora_r.", least=0)
    lora_dropout: float = _option(
        "Adapter", 0.0, "The share of an adapter's inputs that is dropped.", least=0)
    lora_target_modules: list[str] = _option(
        "Adapter", ["all-linear"], "The linear layers to adapt, such as q_proj v_proj.")
    use_rslora: bool = _option("Adapter", False, "Scale by lora_alpha / sqrt(lora_r) instead.")
    use_dora: bool = _option("Adapter", False, "Train each output's magnitude as well (DoRA).")
    use_qalora: bool = _option(
        "Adapter", False, "On GPTQ, pool the inputs by group, so that the adapter can be merged "
        "into the quantized model (QA-LoRA).")
    qalora_group_size: int | None = _option(
        "Adapter", None, "The inputs in a pool; the checkpoint's group size if not given.", least=1)
    rank_pattern: list[str] = _option(
        "Adapter", [], "Other ranks for some layers, such as q_proj=8 layers.0.mlp.up_proj=32.")
    alpha_pattern: list[str] = _option("Adapter", [], "The same for lora_alpha.")
    layers_to_transform: list[str] = _option(
        "Adapter", [], "The decoder layers to adapt, counted from 0; all if not given.")
    modules_to_save: list[str] = _option(
        "Adapter", [], "Modules to train whole: the embedding, the head or norms, such as lm_head.")
    trainable_token_indices: list[str] = _option(
        "Adapter", [], "Token ids whose rows of the embedding and the head are trained.")
    added_tokens: list[str] = _option(
        "Adapter", [], "Tokens to add to the tokenizer, whose rows are trained. Each is taken as "
        "written, commas and brackets included.")
    init_adapter: str | None = _option(
        "Adapter", None, "A peft folder to start from. Its settings replace those above.")

    max_length: int = _option(
        "Data", 2048, "Longer examples are cut, and plain text is split into windows.", least=2)
    shuffle: bool = _option("Data", True, "Visit the examples in a new order in each epoch.")
    seed: int = _option(
        "Data", 42, "Decides the order, the validation split, new adapters and dropout.", least=0)
    train_on_inputs: bool = _option("Data", False, "Supervise prompts as well as answers.")
    chat_template_path: str | None = _option(
        "Data", None, "A Jinja file that takes the place of the tokenizer's chat template.")
    prompt_template_name: str = _option(
        "Data", "alpaca", "The prompts of Alpaca rows: a JSON file with prompt_input and "
        "prompt_no_input, or the name of one in ./templates.")
    beta: float = _option(
        "Data", 0.1, "With preference pairs, how closely DPO keeps to the starting model.", least=0)
    share_prefixes: bool = _option(
        "Data", True, "Compute the tokens with which a micro-batch's examples start alike only "
        "once, where that pays.")
    val_set_size: float = _option(
        "Data", 0, "Rows held out for validation; below 1, their share of all rows.", least=0)

    batch_size: int | None = _option(
        "Step", None, f"Examples per step over all GPUs; {DEFAULT_BATCH_SIZE} if not given.",
        least=1)
    per_device_train_batch_size: int | None = _option(
        "Step", None, "In place of batch_size: a step is this x gradient_accumulation_steps x the "
        "number of GPUs.", least=1)
    gradient_accumulation_steps: int | None = _option(
        "Step", None, "See per_device_train_batch_size. Whichever is not given counts as 1.",
        least=1)
    micro_batch_tokens: int | Literal["auto"] = _option(
        "Step", "auto", "The most tokens in a micro-batch. A longer example runs alone.", least=1)

    optim: Literal["adamw", "adamw_8bit", "sgd"] = _option(
        "Optimizer", "adamw", "The optimizer. adamw_8bit keeps a quarter of adamw's state; sgd has "
        "no momentum.")
    learning_rate: float = _option("Optimizer", 2e-4, "The peak learning rate.", least=0)
    loraplus_lr_ratio: float = _option(
        "Optimizer", 1.0, "LoRA+: the B matrices learn so many times as fast.", least=0)
    lr_scheduler_type: LearningRateCurve = _option(
        "Optimizer", "cosine", "The learning rate's curve, as in transformers.")
    warmup_steps: float = _option(
        "Optimizer", 0.03, "Steps of warm-up; below 1, their share of the run.", least=0)
    weight_decay: float = _option("Optimizer", 0.0, "Weight decay on the adapters.", least=0)
    max_grad_norm: float = _option(
        "Optimizer", 1.0, "Clip the whole model's gradient to this norm; 0 does not clip.", least=0)
    num_train_epochs: float = _option("Optimizer", 3, "Passes over the data.", least=0)
    max_steps: int | None = _option(
        "Optimizer", None, "The run's length in steps. Wins over num_train_epochs.", least=1)

    num_stages: int | Literal["auto"] = _option(
        "Layout", "auto", "GPUs in a pipeline. The other GPUs form replicas of it.", least=1)
    schedule: Schedule = _option(
        "Layout", "auto", "The order of work. interleaved and v put two chunks on each GPU.")
    partition: str = _option(
        "Layout", "auto", "Decoder layers per chunk in model order, such as 19,13; or a "
        "partitioner: auto, uniform, bytes, time, minmax, search, or module:function.")
    device_map: str | dict[str, int | str] | None = _option(
        "Layout", None, "A transformers device map, or a file with one, in place of partition.")
    max_memory: str | dict[int | str, str | int] | None = _option(
        "Layout", None, "The memory to use of each GPU, CUDA context included: 22GiB, or "
        "22GiB,10GiB, or a transformers map, whose cpu entry bounds offloading. What is free, if "
        "not given.")
    recompute: Literal["auto", "none", "full"] = _option(
        "Layout", "auto", "Which layers drop their activations and compute them again for the "
        "backward pass. auto picks as few as fit.")
    offload: Literal["auto", "none", "full"] = _option(
        "Layout", "auto", "What is kept in host memory. auto picks the least that fits: the "
        "embedding, then saved activations, optimizer state and frozen layers.")
    cuda_graphs: Literal["auto", "none", "full"] = _option(
        "Layout", "auto", "Replay the layers from CUDA graphs, which speeds up short rows and "
        "takes more memory. auto does so where that pays.")
    profile: str | None = _option(
        "Layout", None, "A profile.json of an earlier run, whose timings the planner then uses.")

    logging_steps: int = _option(
        "Cadence", 1, "Steps between lines of progress and of metrics.jsonl.", least=1)
    eval_steps: int | None = _option(
        "Cadence", None, "Steps between validations; each epoch if not given.", least=1)
    save_steps: int | None = _option(
        "Cadence", None, "Steps between checkpoints; every 15 minutes if not given.", least=1)
    save_total_limit: int = _option(
        "Cadence", 3, "The newest checkpoints to keep, beside the one with the best validation "
        "loss.", least=1)
    resume_from_checkpoint: str | None = _option(
        "Cadence", None, "A checkpoint of another run to go on from. A run needs no option to go "
        "on from its own.")
    stall_seconds: float = _option(
        "Cadence", 120, "How long a rank may be silent, or all ranks stand still within a step, "
        "before the run is stopped.", least=1)
    mmlu: str | None = _option(
        "Cadence", None, "Score MMLU at each validation, or in evaluate: a file of QLoRA's, or a "
        "Hub name such as cais/mmlu.")
    num_fewshot: int | None = _option(
        "Cadence", None, "The solved examples before each question of the Hub's MMLU or of a task; "
        "none, or the task's own number, if not given.", least=0)
    report_to: list[str] = _option(
        "Cadence", ["none"], "Trackers for the metrics: tensorboard, wandb, mlflow or trackio.")
    run_name: str | None = _option(
        "Cadence", None, "The run's name for trackers; that of output_dir if not given.")
    wandb_project: str | None = _option(
        "Cadence", None, "The project for wandb or trackio. On its own, it turns wandb on.")
    trace: str | None = _option(
        "Cadence", None, "Write a Perfetto trace to this file: of the last step, or for plan, of "
        "the simulated one.")
    # fmt: on

    def __post_init__(self) -> None:
        for option in fields(self):
            value, least = getattr(self, option.name), option.metadata["least"]
            is_number = least is not None and isinstance(value, int | float)
            if is_number and not math.isfinite(value):
                raise UserError(f"{option.name} must be a finite number, not {value}.")
            if is_number and value < least:
                raise UserError(f"{option.name} must be at least {least}, not {value}.")
        for name in ("val_set_size", "warmup_steps"):
            if (value := getattr(self, name)) > 1 and value % 1:
                raise UserError(f"{name} must be a whole number or a share below 1, not {value}.")
        if self.lora_dropout >= 1:
            raise UserError(f"lora_dropout must be below 1, not {self.lora_dropout}.")
        if not self.num_train_epochs and not self.max_steps:
            raise UserError("num_train_epochs must be above 0.")
        if self.batch_size and (
            self.per_device_train_batch_size or self.gradient_accumulation_steps
        ):
            raise UserError(
                "Give batch_size, or per_device_train_batch_size and gradient_accumulation_steps, "
                "but not both."
            )
        if self.qalora_group_size and not self.use_qalora:
            raise UserError("qalora_group_size needs use_qalora.")
        if self.validation_file and self.val_set_size:
            raise UserError("Give validation_file or val_set_size, but not both.")
        self.column_names()
        self.datasets()
        for name in _WORD_LISTS:
            setattr(self, name, words_of(getattr(self, name)))
        if not self.lora_target_modules:
            raise UserError("lora_target_modules is empty; name linear layers, or all-linear.")
        self.trackers()

    def trackers(self) -> list[str]:
        names = [name for name in self.report_to if name != "none"]
        if unknown := set(names) - set(TRACKERS):
            raise UserError(f"report_to: {unknown.pop()} is not one of {', '.join(TRACKERS)}.")
        implied = self.wandb_project and not {"wandb", "trackio"} & set(names)
        return names + ["wandb"] * bool(implied)

    def datasets(self) -> list[tuple[str, str, float]]:
        """Each one's option, name and weight."""
        found = [("dataset_name", self.dataset_name, 1.0)] if self.dataset_name else []
        for entry in self.dataset_mix:
            parts = re.fullmatch(r"(.+?)(?:=([-+.\d]+))?", entry)
            try:
                weight = float(parts[2] or 1) if parts else 0
            except ValueError:
                weight = 0
            if not parts or not 0 < weight <= MOST_WEIGHT:
                raise UserError(
                    f"dataset_mix: write {entry!r} as NAME=WEIGHT, with a weight above 0 and at "
                    f"most {MOST_WEIGHT}."
                )
            found.append(("dataset_mix", parts[1], weight))
        return found

    def column_names(self) -> dict[str, str]:
        """From the data's own names to ours."""
        names = {}
        for pair in ",".join(self.dataset_columns).split(",") if self.dataset_columns else ():
            ours, _, theirs = (word.strip().lower() for word in pair.partition("="))
            if ours not in COLUMNS or not theirs:
                raise UserError(
                    f"dataset_columns: write {pair!r} as OURS=YOURS, such as prompt=question. "
                    f"Ours are {', '.join(sorted(COLUMNS))}."
                )
            names[theirs] = ours
        return names

    def examples_per_step(self, num_gpus: int) -> int:
        per_device, repeats = self.per_device_train_batch_size, self.gradient_accumulation_steps
        if per_device or repeats:
            return (per_device or 1) * (repeats or 1) * num_gpus
        return self.batch_size or DEFAULT_BATCH_SIZE


@dataclass
class LaunchOptions(Options):
    """The options of `stagetune train`, which starts the launcher itself."""

    num_gpus: int | None = _option(
        "Launch", None, "The ranks to start: all visible cards, or one on the CPU, if not given.", 1
    )


@dataclass
class PlanOptions(Options):
    """The options of `plan`."""

    gpus: str | None = _option(
        "Plan", None, "The cards to plan for, such as rtx3090,rtx3090 or 8xa100. If not given, "
        "those of the profile, or else this machine's."
    )
    json: bool = _option("Output", False, _JSON_HELP)


@dataclass
class PreviewOptions(Options):
    """The options of `preview`."""

    num_examples: int = _option("Preview", 3, "The examples to show, from the first on.", least=0)
    json: bool = _option("Output", False, _JSON_HELP)


# fmt: off
@dataclass
class UseOptions(LaunchOptions):
    """What `evaluate` and `generate` share."""

    adapter: str | None = _option(
        "Use", None, "A run, a checkpoint or any peft LoRA folder. Its base model and quantization "
        "are used unless others are given.")
    json: bool = _option("Output", False, _JSON_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init_adapter and not self.adapter:
            raise UserError("init_adapter is for training. Name the adapter with --adapter.")


@dataclass
class EvaluateOptions(UseOptions):
    """The options of `evaluate`."""

    tasks: list[str] = _option(
        "Evaluate", [], "Tasks of lm-eval, which must be installed, or their YAML files.")
    limit: int | None = _option("Evaluate", None, "The most questions of each task.", least=1)


@dataclass
class GenerateOptions(UseOptions):
    """The options of `generate`."""

    prompt: str | None = _option("Generate", None, "With no prompt or file, a chat starts.")
    prompts_file: str | None = _option("Generate", None, "A text file with a prompt on each line.")
    raw: bool = _option("Generate", False, "Continue the prompt as it is, with no template.")
    max_new_tokens: int = _option("Generate", 256, "The most tokens in an answer.", least=1)
    temperature: float = _option("Generate", 0.7, "0 always takes the likeliest token.", least=0)
    top_p: float = _option(
        "Generate", 0.9, "Draw from the likeliest tokens that add up to this share.", least=0)
    top_k: int = _option("Generate", 0, "Draw from so many of them; 0 for all.", least=0)
    repetition_penalty: float = _option(
        "Generate", 1.0, "Above 1, tokens that have occurred become less likely.", least=0.01)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p > 1:
            raise UserError(f"top_p must be at most 1, not {self.top_p}.")


@dataclass
class MergeOptions:
    """The options of `merge` and `export`."""

    adapter: str | None = _option(
        "Merge", None, "A run, a checkpoint or any peft LoRA folder. It needs no flag.")
    base: str | None = _option("Merge", None, "The base model, if not the one that it names.")
    output: str | None = _option(
        "Merge", None, "A new folder; merged or exported in the run's, if not given.")
    merge_into: Literal["dequantized", "original", "zero_points"] = _option(
        "Merge", "dequantized", "The weights that training saw, or those before quantization; or "
        "for QA-LoRA, the zero points of a model that stays quantized.")
    quantization: Literal["nf4", "fp4", "int8", "none"] | None = _option(
        "Merge", None, "What training saw: as the run says, or else none.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option(
        "Merge", "auto", "The merged model's type. auto is float16 if the base is, else bfloat16.")
# fmt: on


def words_of(values: list[Any]) -> list[str]:
    """A list may also be written a,b or '[a,b]'."""
    return re.findall(r"[^\s,\[\]'\"]+", " ".join(map(str, values)))


def cache_folder() -> Path:
    """Where timings and tokenised data are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stagetune")


def count_or_share(value: float, total: int) -> int:
    """Reads an option that is a count from 1 up, and a share of `total` below that."""
    return int(value) if value >= 1 else math.ceil(round(value * total, 9))

"""Reads options from flags and from a YAML file."""

import difflib
import re
from argparse import SUPPRESS
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from ..config import Options
from ..errors import UserError

ALIASES = {
    "base_model": "model_name_or_path",
    "data_path": "dataset_name",
    "cutoff_len": "max_length",
    "num_epochs": "num_train_epochs",
    "wandb_run_name": "run_name",
}
"""alpaca-lora's flags, which work as ours do."""
NEEDLESS = {
    "micro_batch_size": "the planner packs examples into rows that fit",
    "group_by_length": "examples are packed with no padding",
    "add_eos_token": "an answer always ends with a supervised end token",
    "wandb_watch": "trackers get only the metrics",
    "wandb_log_model": "trackers get only the metrics",
}
"""Its flags that are accepted and do nothing, and why."""
FOREIGN_NAMES = {
    "model_name": "model_name_or_path",
    "data_files": "dataset_name",
    "dataset": "dataset_name",
    "dataset_config_name": "dataset_config",
    "eval_dataset": "validation_file",
    "max_seq_length": "max_length",
    "sequence_len": "max_length",
    "chat_template": "chat_template_path",
    "dpo_beta": "beta",
    "lora_rank": "lora_r",
    "load_in_4bit": "quantization",
    "load_in_8bit": "quantization",
    "bf16": "dtype",
    "fp16": "dtype",
    "lr": "learning_rate",
    "warmup_ratio": "warmup_steps",
    "gradient_checkpointing": "recompute",
}
"""Other trainers' names for our options."""


def parse(kind: type[Any], arguments: Sequence[str], command: str) -> dict[str, Any]:
    """The options that were given. Flags win over `--config`, wherever they stand."""
    options = {option.name: option for option in fields(kind)}
    known = [*options, *NEEDLESS, "config", "help", "local_rank"]
    flags = [_spelled(argument, known) for argument in arguments]
    parser = _parser(options, command)
    try:
        given = parser.parse_args(flags, defaults=False).as_dict()
    except ArgumentError as error:
        raise UserError(_explained(error, options)) from None
    for name in ("local_rank", *NEEDLESS):
        given.pop(name, None)
    if file := given.pop("config", None):
        try:
            given = parser.parse_object(_read(file, options), defaults=False).as_dict() | given
        except ArgumentError as error:
            raise UserError(f"{file}: {_explained(error, options)}") from None
    return given


def script_of(command: str) -> str:
    """launch/ is on a rank's import path, where evaluate.py would hide a package of that name."""
    return f"launch/{'run_' * (command in ('evaluate', 'generate'))}{command}.py"


def parse_for_rank(
    kind: type[Options], arguments: Sequence[str], command: str, num_ranks: int
) -> dict[str, Any]:
    """The same, less `num_gpus`, which the launcher has acted on."""
    given = parse(kind, arguments, f"stagetune {command}")
    if given.pop("num_gpus", None) not in (None, num_ranks):
        raise UserError(
            f"num_gpus differs from the {num_ranks} ranks that were started. Give it to the "
            f"launcher, as in: deepspeed --num_gpus 2 {script_of(command)}"
        )
    return given


def needless_flags(arguments: Sequence[str]) -> list[str]:
    """A notice for each."""
    names = (
        argument.lstrip("-").partition("=")[0].replace("-", "_")
        for argument in arguments
        if argument.startswith("--")
    )
    return [f"--{name} does nothing: {NEEDLESS[name]}." for name in names if name in NEEDLESS]


def default_of(option: Field[Any]) -> Any:
    return option.default if option.default_factory is MISSING else option.default_factory()


def describe(kind: Any) -> str:
    """An option's type in a few words."""
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    if get_origin(kind) in (list, dict):
        return f"a {'list' if get_origin(kind) is list else 'mapping'}"
    if members := [member for member in get_args(kind) if member is not type(None)]:
        return " or ".join(m if isinstance(m, str) else describe(m) for m in members)
    return words[kind]


def _parser(options: dict[str, Field[Any]], command: str) -> ArgumentParser:
    parser = ArgumentParser(prog=command, usage="%(prog)s [options]", exit_on_error=False)
    parser.add_argument("--config", help="A YAML file whose keys are these options. Flags win.")
    parser.add_argument("--local_rank", type=int, help=SUPPRESS)  # the launcher adds it
    for name in NEEDLESS:
        parser.add_argument(f"--{name}", nargs="?", help=SUPPRESS)
    groups: dict[str, Any] = {}
    for name, option in options.items():
        settings: dict[str, Any] = {"type": option.type}
        if name == "prompt":  # any text at all, even "null" or what looks like YAML
            settings = {}
        elif option.type is bool:
            settings |= {"nargs": "?", "const": True}
        elif get_origin(option.type) is list:
            settings = {"type": str, "nargs": "+"}
        title = option.metadata["group"]
        group = groups.get(title) or groups.setdefault(title, parser.add_argument_group(title))
        group.add_argument(
            f"--{name}", default=default_of(option), help=option.metadata["help"], **settings
        )
    return parser


def _spelled(argument: str, known: Sequence[str]) -> str:
    flag = re.match(r"--([\w-]+)", argument)
    return f"--{_known(flag[1], known)}{argument[flag.end() :]}" if flag else argument


def _known(spelling: str, known: Sequence[str]) -> str:
    name = spelling.replace("-", "_")
    if (name := ALIASES.get(name, name)) in known:
        return name
    close = (
        [FOREIGN_NAMES[name]]
        if name in FOREIGN_NAMES
        else difflib.get_close_matches(name, known, 1)
    )
    hint = f"Did you mean {close[0]}?" if close else "--help lists them."
    raise UserError(f"There is no option {spelling}. {hint}")


def _read(file: str, options: dict[str, Field[Any]]) -> dict[str, Any]:
    try:
        text = Path(file).expanduser().read_bytes()
        typed, written = yaml.safe_load(text) or {}, yaml.load(text, yaml.BaseLoader)
    except OSError as error:
        raise UserError(f"config: cannot read {file}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date that does not exist
        raise UserError(f"config: cannot read {file}: {error}") from None
    if not isinstance(typed, dict):
        raise UserError(f"config: {file} must hold lines of `option: value`.")
    values = {}
    for key, value in typed.items():
        try:
            name = _known(str(key), list(options))
        except UserError as error:
            raise UserError(f"{file}: {error}") from None
        if value is None:  # left blank, so the default holds
            continue
        # Text stays as it was written: to YAML, `output_dir: 1.10` is 1.1 and `007` is 7.
        kind, plain = options[name].type, written.get(key, value)
        if get_origin(kind) is list:
            if isinstance(plain, dict):
                plain = [f"{left}={right}" for left, right in plain.items()]
            if not plain:
                continue
            value = plain if isinstance(plain, list) else [plain]
        elif str in (kind, *get_args(kind)) and not isinstance(value, dict):
            value = ",".join(map(str, plain)) if isinstance(plain, list) else plain
        values[name] = value
    return values


def _explained(error: ArgumentError, options: dict[str, Field[Any]]) -> str:
    key = re.search(r'Parser key "(\w+)"', str(error))
    value = re.search(r"(?:Got|Given) value: (.*)", str(error))
    if key and value and key[1] in options:
        return f"{key[1]} must be {describe(options[key[1]].type)}, not {value[1]}."
    return str(error)

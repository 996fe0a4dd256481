"""What the options name: the model's files, and those that an earlier run left."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Options, UseOptions
from ..errors import UserError
from ..model.adapter_config import read_config
from ..model.source import Source
from ..model.stored_adapter import Stored
from ..model.tokens import add_tokens, check_tokenizer
from ..storage.checkpoints import STATE_FILE
from ..storage.run_folder import PLAN_FILE


class Model(NamedTuple):
    source: Source
    adapter: Stored | None


def open_model(options: Options) -> Model:
    """A run's adapter comes with the run's tokenizer, to be used or if it may have more tokens."""
    if not options.model_name_or_path:
        raise UserError("model_name_or_path is missing.")
    source = Source(options.model_name_or_path, options.model_revision, options.trust_remote_code)
    option = "adapter" if isinstance(options, UseOptions) else "init_adapter"
    adapter = (
        Stored(Path(name).expanduser(), option) if (name := getattr(options, option)) else None
    )
    file = run_file(name, "tokenizer_config.json")
    if file and adapter and (option == "adapter" or adapter.num_tokens()):
        source.tokenizer_folder = file.parent
    recorded = _recorded(name)
    names = dict.fromkeys([*recorded.get("added_tokens", []), *options.added_tokens])
    add_tokens(source, list(names), adapter)
    if adapter and not file and not recorded:
        check_tokenizer(source, adapter)
    return Model(source, adapter)


def run_file(adapter: str | None, name: str) -> Path | None:
    """A file that a run left: beside its adapter, or above a checkpoint's."""
    folder = Path(adapter or "").expanduser().absolute()
    places = (folder, folder.parent)[: 1 + folder.name.startswith("checkpoint-")] if adapter else ()
    return next((place / name for place in places if (place / name).is_file()), None)


class Trained(NamedTuple):
    quantization: str
    dtype: str


def trained_in(adapter: str) -> Trained | None:
    """How a run or a checkpoint held its base. Another program's adapter does not say."""
    found = _recorded(adapter)
    has_all = found.keys() >= set(Trained._fields)
    return Trained(*(found[key] for key in Trained._fields)) if has_all else None


def _recorded(adapter: str | None) -> dict[str, Any]:
    """A checkpoint's settings, or else a run's plan."""
    for name in (STATE_FILE, PLAN_FILE):
        if file := run_file(adapter, name):
            with suppress(OSError, ValueError, TypeError, AttributeError):
                stored = json.loads(file.read_bytes())
                return dict(stored.get("settings", stored))
    return {}


def with_runs_base(given: dict[str, Any]) -> dict[str, Any]:
    """What the user left open is as the adapter was trained: the model, its commit, its format."""
    if not (adapter := given.get("adapter")):
        if not given.get("model_name_or_path"):
            raise UserError("Give model_name_or_path, or adapter, or both.")
        return given
    config, found = read_config(Path(adapter).expanduser(), "adapter"), {}
    if given.get("model_name_or_path") in (None, config.base_model_name_or_path):
        found = {"model_name_or_path": config.base_model_name_or_path}
        found["model_revision"] = config.revision
    if trained := trained_in(adapter):
        # Any other format came with the checkpoint, and will again.
        is_ours = trained.quantization in ("nf4", "fp4", "int8")
        found["quantization"] = trained.quantization if is_ours else "none"
    found |= {name: value for name, value in given.items() if value is not None}
    if not found.get("model_name_or_path"):
        raise UserError(f"{adapter} does not name its base model, so the command must.")
    return found

"""Where a run starts, and whether it is still the run that its checkpoint came from."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config import Options
from ..errors import UserError
from ..model.adapter_config import CONFIG_FILE
from ..storage.checkpoints import (
    OPTIMIZER_FILE,
    STATE_FILE,
    Checkpoint,
    Damaged,
    RunState,
    checkpoints_in,
    read_checkpoint,
)
from ..storage.run_folder import RunFolder
from .job import Job

_HELD = (
    "matmul", "max_length", "shuffle", "seed", "train_on_inputs", "val_set_size", "optim",
    "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm",
    "loraplus_lr_ratio",
)  # fmt: skip
"""Options that decide the result as they stand. Others do so through the inputs' fingerprints."""
_FREE_IN_A_NEW_FOLDER = {"learning_rate", "lr_scheduler_type", "warmup_steps", "num_steps"}
_NAMES = {"num_steps": "the steps that max_steps or num_train_epochs make"}
_INPUTS = {
    "model": "the model's weights or config",
    "data": "the tokenised data",
    "reference": "init_adapter, which is DPO's reference,",
}


def from_plain_adapter(options: Options, say: Callable[[str], None]) -> Options:
    """As in alpaca-lora, resuming from an adapter that has no optimizer state starts from it."""
    path = Path(options.resume_from_checkpoint or "").expanduser()
    is_ours = any((path / name).exists() for name in (STATE_FILE, OPTIMIZER_FILE))
    if not options.resume_from_checkpoint or is_ours or next(checkpoints_in(path), None):
        return options
    if not (path / CONFIG_FILE).is_file():
        return options
    if path.resolve().parent == Path(options.output_dir or "").expanduser().resolve():
        raise UserError(
            f"resume_from_checkpoint: {path} is another program's checkpoint. To start from its "
            "adapter, give a new output_dir."
        )
    say(f"{path} holds only an adapter, so the run starts from its weights, at step 1.")
    return replace(options, init_adapter=str(path), resume_from_checkpoint=None)


def find_start(
    folder: RunFolder, options: Options, say: Callable[[str], None]
) -> Checkpoint | None:
    """The folder's own checkpoints come first, so that the same command always goes on."""
    own, given = folder.newest_checkpoint(say), options.resume_from_checkpoint
    if not given or given.lower() in ("true", "false"):
        return own
    path = Path(given).expanduser()
    path = next((newest for _, newest in checkpoints_in(path)), path)
    if own and path.resolve().parent == folder.path.resolve() and path.name != own.path.name:
        raise UserError(
            f"resume_from_checkpoint: {folder.path} goes on from {own.path.name}. To go back to "
            f"{path.name}, give a new output_dir."
        )
    try:
        return own or read_checkpoint(path)
    except Damaged as fault:
        raise UserError(
            f"resume_from_checkpoint: {path} is not a whole checkpoint: {fault}."
        ) from None


def held_to(state: RunState | None, options: Options) -> Options:
    """The model's commit and the step's size are those of the first launch."""
    if state is None:
        return options
    is_same_name = options.model_revision in (None, state.settings["model_revision"])
    return replace(
        options,
        model_revision=state.model_commit if is_same_name else options.model_revision,
        batch_size=options.examples_per_step(state.num_gpus),
        per_device_train_batch_size=None,
        gradient_accumulation_steps=None,
    )


def settings_of(job: Job, given: Options) -> dict[str, Any]:
    """As JSON holds them. `given` has the options as the user wrote them."""
    assert job.data
    dataset, steps = job.data
    found = {name: getattr(job.options, name) for name in _HELD} | job.adapters.settings()
    found |= {
        "model": "random" if given.random_weights else job.source.fingerprint(),
        "model_revision": given.model_revision,
        "added_tokens": job.source.added_names,
        "data": dataset.fingerprint,
        "quantization": job.quantization,
        "dtype": job.shape.dtype,
        "batch_size": job.batch_size,
        "num_steps": steps.total,
        "beta": given.beta if dataset.train.are_pairs else None,
        "reference": job.adapters.fingerprint() if dataset.train.are_pairs else None,
    }
    return dict(json.loads(json.dumps(found)))


def check_same_run(start: Checkpoint, now: dict[str, Any], options: Options, is_own: bool) -> None:
    """A setting that the checkpoint does not have is one that its version did not offer."""
    then = start.state.settings
    free = {"model_revision"} | (set() if is_own else _FREE_IN_A_NEW_FOLDER)
    free |= {"dtype"} if options.dtype == "auto" else set()  # other cards may need another
    changed = [name for name in then if name not in free and then[name] != now.get(name)]
    if changed:
        differences = (
            f"{_INPUTS[name]} changed"
            if name in _INPUTS
            else f"{_NAMES.get(name, name)} was {then[name]}, and is now {now.get(name)}"
            for name in changed
        )
        cure = "Undo that, or start afresh in another output_dir."
        if _FREE_IN_A_NEW_FOLDER.issuperset(changed):
            cure = f"To go on so, give a new output_dir and --resume_from_checkpoint {start.path}"
        raise UserError(f"{start.path} is of another run: {'; '.join(differences)}. {cure}")
    if not is_own and start.state.step >= now["num_steps"]:
        raise UserError(
            f"resume_from_checkpoint: {start.path} has made {start.state.step} steps, and this run "
            f"has {now['num_steps']}. Raise max_steps or num_train_epochs."
        )

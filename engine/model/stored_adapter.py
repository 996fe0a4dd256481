"""An adapter as peft stores it."""

import re
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import UserError, first_line
from .adapter_config import WEIGHTS_FILE, read_config


class Stored:
    """A peft folder, which `option` named."""

    def __init__(self, folder: Path, option: str) -> None:
        self.folder, self.option = folder, option
        self.config, self.tensors = read_config(folder, option), _read_tensors(folder, option)

    def token_ids(self) -> list[int]:
        """Those whose rows it has trained."""
        given = self.config.trainable_token_indices or {}
        return given if isinstance(given, list) else [i for each in given.values() for i in each]

    def num_tokens(self) -> int:
        """The least vocabulary that has its trained rows and tables."""
        whole = (
            t for name, t in self.tensors.items() if not re.search("lora_|token_adapter", name)
        )
        return max(
            [0, *(1 + i for i in self.token_ids()), *(len(t) for t in whole if t.dim() == 2)]
        )


def _read_tensors(folder: Path, option: str) -> dict[str, Tensor]:
    """Mapped, not read. Older peft wrote a .bin file."""
    file = next(
        (f for f in (folder / WEIGHTS_FILE, folder / "adapter_model.bin") if f.exists()),
        folder / WEIGHTS_FILE,
    )
    try:
        if file.suffix == ".bin":
            return dict(torch.load(file, "cpu", weights_only=True, mmap=True))
        return load_file(file)
    except (OSError, SafetensorError, UnpicklingError, RuntimeError) as error:
        raise UserError(f"{option}: cannot read {file}: {first_line(error)}") from None

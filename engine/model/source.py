"""Where a model comes from: its files in a folder or on the Hub, and the tensors in them."""

import hashlib
import json
import mmap
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.constants import HF_HUB_CACHE
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from ..disk import check_room
from ..errors import UserError, first_line

NUM_READERS = 4
SAMPLED_VALUES = 1024


def seeded(name: str, seed: int, device: torch.device) -> torch.Generator:
    """A generator for the tensor called `name`, the same on whichever rank holds it."""
    return torch.Generator(device).manual_seed(zlib.crc32(f"{seed}:{name}".encode()))


MERGED_KEY = "stagetune_merged_into"
"""In config.json, the format of the dequantized weights into which an adapter was merged."""


class Source:
    """A folder, or a Hub repository at one commit. Files are fetched only when asked for."""

    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False):
        folder = Path(name).expanduser()
        self.is_local = folder.is_dir()
        self.name = str(folder) if self.is_local else name
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        self.tokenizer_folder: Path | None = None
        """Where the tokenizer is, if not with the model."""
        self.added_names: list[str] = []
        self.added_ids: list[int] = []
        """The tokens whose rows must be trained, since the run adds them."""
        self._ahead: dict[str, Future[Tensor]] = {}
        config_file = None if folder.is_file() else self.find("config.json")
        if config_file is None and (name.endswith(".gguf") or any(folder.glob("*.gguf"))):
            raise UserError(f"model_name_or_path: {name} is GGUF. Name the model's original.")
        if config_file is None:
            raise UserError(f"model_name_or_path: {self._lacks('config.json')}.")
        if not self.is_local:
            self.revision = config_file.parent.name  # the cache names a snapshot by its commit
        with self._reading("config.json"):
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                config_file.parent, trust_remote_code=False
            )
        self.num_stored_tokens: int = getattr(self.config.get_text_config(), "vocab_size", 0)
        """The rows of the stored embedding. With added tokens, the config comes to have more."""

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """How the checkpoint is quantized; AutoGPTQ kept that in a file of its own."""
        own = getattr(self.config, "quantization_config", None) or {}
        if own.get("quant_method", "gptq") != "gptq" or not (
            file := self.find("quantize_config.json")
        ):
            return dict(own)
        with self._reading(file.name):
            return dict(json.loads(file.read_bytes()) | own)

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except EntryNotFoundError:  # also when the Hub is out of reach and the cache lacks it
            return None
        except Exception as error:  # of many unrelated types
            raise UserError(
                f"model_name_or_path: {self.name} is not a folder, and the Hub did not give its "
                f"{filename}: {first_line(error)}"
            ) from None

    @cached_property
    def tokenizer(self) -> Any | None:
        """None for a model without one, which can still train on tokenised rows."""
        if not self.tokenizer_folder and not any(
            map(self.find, ("tokenizer_config.json", "tokenizer.json", "tokenizer.model"))
        ):
            return None
        with self._reading("tokenizer"):
            return AutoTokenizer.from_pretrained(
                self.tokenizer_folder or self.name,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
            )

    @cached_property
    def shards(self) -> dict[str, str]:
        """The file of each stored tensor."""
        for filename in self._weight_files():
            if index := self.find(f"{filename}.index.json"):
                with self._reading(index.name):
                    return dict(json.loads(index.read_bytes())["weight_map"])
            self._check_room({filename})
            if self.find(filename):
                with self._open(filename) as (names, _):
                    return dict.fromkeys(names, filename)
        raise UserError(f"model_name_or_path: {self._lacks('model.safetensors')}.")

    def end_token_ids(self) -> list[int]:
        """Those at which the stock model stops generating."""
        ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        if file := self.find("generation_config.json"):
            with self._reading(file.name):
                ids = json.loads(file.read_bytes()).get("eos_token_id", ids)
        return [ids] if isinstance(ids, int) else list(ids or ())

    def check_room(self, names: Iterable[str]) -> None:
        """For those files of these tensors that are still to be downloaded."""
        self._check_room({self.shards[name] for name in names})

    def fingerprint(self) -> str:
        """The commit; or a digest of the config and of each tensor's ends, however sharded."""
        if not self.is_local:
            return str(self.revision)
        digests = {}
        for filename in set(self.shards.values()):
            with self._open(filename) as (names, get):
                for name in names:
                    values = get(name).reshape(-1)
                    ends = torch.cat([values[:SAMPLED_VALUES], values[-SAMPLED_VALUES:]])
                    digests[name] = zlib.crc32(ends.view(torch.uint8).numpy().data)
        config = json.loads(Path(self.name, "config.json").read_bytes())
        config.pop("transformers_version", None)
        return hashlib.sha256(json.dumps([config, digests], sort_keys=True).encode()).hexdigest()

    def read_ahead(self, names: Iterable[str]) -> None:
        """Starts to bring these tensors off the disk, while the card quantizes others."""
        readers = ThreadPoolExecutor(NUM_READERS)
        self._ahead = {name: readers.submit(self._paged_in, name) for name in names}
        readers.shutdown(wait=False)

    def read(self, name: str) -> Tensor:
        """One tensor. Its file is mapped for this read alone, so host memory stays flat."""
        return self._ahead.pop(name).result() if name in self._ahead else self._mapped(name)

    def _weight_files(self) -> list[str]:
        """The names that its weights may have, or with .index.json, their index."""
        settings, names = self.quantization, ["model.safetensors", "pytorch_model.bin"]
        if "bits" not in settings:
            return names
        stems = [f"gptq_model-{settings['bits']}bit-{settings.get('group_size')}g"]
        stems += [Path(settings.get("model_file_base_name") or "model").name]
        found = [file.name for file in Path(self.name).glob("*.safetensors") if self.is_local]
        names += [stem + suffix for stem in stems for suffix in (".safetensors", ".bin", ".pt")]
        return names + found * (len(found) == 1)

    def _check_room(self, filenames: set[str]) -> None:
        needed = 0
        for filename in () if self.is_local else filenames:
            with suppress(Exception):  # fetching the file will say what is wrong
                file = hf_hub_download(self.name, filename, revision=self.revision, dry_run=True)
                needed += (file.file_size or 0) * file.will_download
        cure = "Free some, or name another place with HF_HOME."
        check_room(Path(HF_HUB_CACHE), needed, f"Downloading {self.name} needs", cure)

    def _mapped(self, name: str) -> Tensor:
        with self._open(self.shards[name]) as (_, get):
            return get(name)

    def _paged_in(self, name: str) -> Tensor:
        tensor = self._mapped(name)
        tensor.reshape(-1)[:: mmap.PAGESIZE // tensor.element_size()].clone()  # touches each page
        return tensor

    def _lacks(self, filename: str) -> str:
        if self.is_local:
            return f"{self.name} has no {filename}"
        return (
            f"{self.name} is not a folder, and the Hub is out of reach or has no {filename} there"
        )

    @contextmanager
    def _open(self, filename: str) -> Iterator[tuple[Iterable[str], Callable[[str], Tensor]]]:
        """The names in a file of weights, and what reads one of them."""
        path = self.find(filename)
        if path is None:
            raise UserError(f"model_name_or_path: {self._lacks(filename)}.")
        try:
            if filename.endswith(".safetensors"):
                with safe_open(path, "pt") as shard:
                    yield shard.keys(), shard.get_tensor
            else:
                tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
                yield tensors, tensors.__getitem__
        except UnpicklingError:
            raise UserError(
                f"{filename} of {self.name} holds more than tensors, so it is not safe to read."
            ) from None
        except (SafetensorError, OSError, RuntimeError, KeyError) as error:
            raise UserError(f"{filename} of {self.name} is damaged: {first_line(error)}") from None

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        # transformers and its validators raise many unrelated types for a bad file.
        try:
            yield
        except Exception as error:
            raise UserError(f"Cannot read the {what} of {self.name}: {error}") from None

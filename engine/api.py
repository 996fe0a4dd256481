"""stagetune from Python. Keywords are the commands' options, and mistakes raise `UserError`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from .commands.arguments import parse
from .commands.main import prepare_libraries
from .config import LaunchOptions, Options, PlanOptions


def train(**options: Any) -> None:
    """Starts the ranks and waits for them. Raises `CalledProcessError` if the run fails."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = _as_config(options, Path(folder))
        LaunchOptions(**parse(LaunchOptions, arguments, "train"))
        start = f"import sys; sys.path[:] = {sys.path!r}\nimport engine.__main__ as m; m.main()"
        subprocess.run([sys.executable, "-c", start, "train", *arguments], check=True)


def plan(**options: Any) -> dict[str, Any]:
    """What `stagetune plan --json` prints."""
    chosen = _read(PlanOptions, options | {"json": True})
    from .commands.plan import report_of

    return report_of(chosen).to_json()


def stages(device: str = "cpu", **options: Any) -> list[Any]:
    """The embedding, each decoder layer and the head, as `LayerSpec`s for a `PipelineModule`."""
    chosen = _read(Options, options)
    import torch

    from .commands.job import Job, choose_dtype
    from .kernels.support import capability
    from .runtime.pipeline import layer_specs

    place = torch.device(device)
    job = Job(chosen, 1, choose_dtype(chosen, capability(place)), None)
    recomputed = range(job.shape.num_layers * (chosen.recompute == "full"))
    return layer_specs(job.loader(place, job.weights), recomputed)


def row(examples: list[dict[str, list[int]]], device: str = "cpu") -> tuple[Any, ...]:
    """Tokenised examples, packed as the first stage's input."""
    import torch

    from .commands.job import packed

    pairs = ((each["input_ids"], each.get("labels", each["input_ids"])) for each in examples)
    input_ids, rest = packed(pairs, torch.device(device), 16)
    return (input_ids, *(tensor.to(device) for tensor in rest))


def _read(kind: Any, options: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        chosen = kind(**parse(kind, _as_config(options, Path(folder)), "stagetune"))
    prepare_libraries()
    return chosen


def _as_config(options: dict[str, Any], folder: Path) -> list[str]:
    plain = {
        name: str(value) if isinstance(value, Path) else value for name, value in options.items()
    }
    (file := folder / "options.yaml").write_text(yaml.safe_dump(plain))
    return ["--config", str(file)]

"""The loss of a finished run's model: as trained, merged both ways, and each quantized again."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from . import results


def stagetune(*arguments: object) -> str:
    command = [sys.executable, "-m", "engine", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("run", type=Path, help="a run with a val_set_size, whose rows are scored")
    args = parser.parse_args()
    options = yaml.safe_load((args.run / "resolved_config.yaml").read_text())
    rows = [f"--{name}={options[name]}" for name in ("dataset_name", "val_set_size", "seed")]

    def loss(label: str, *flags: object) -> dict[str, object]:
        text = stagetune("evaluate", *rows, "--json", *flags)
        print(found := {"label": label, "loss": json.loads(text)["loss"]})
        return found

    base = ["--model_name_or_path", options["model_name_or_path"]]
    base += ["--quantization", options["quantization"]]
    found = [loss("base alone", *base), loss("base and adapter", "--adapter", args.run)]
    with tempfile.TemporaryDirectory() as scratch:
        for into in ("dequantized", "original"):
            stagetune(
                "merge", args.run, "--merge_into", into, "--output", model := Path(scratch, into)
            )
            for quantization in ("none", "nf4"):
                flags = "--model_name_or_path", model, "--quantization", quantization
                found.append(loss(f"merged into {into}, quantization {quantization}", *flags))
    results.save(args.output / "merging.json", found)


if __name__ == "__main__":
    main()

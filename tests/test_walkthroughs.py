"""The manual's commands as they are written, on tiny models; and the example configs."""

import json
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.workloads import write_config
from engine import api
from engine.commands.arguments import parse
from engine.config import Options

from . import tiny
from .running import ended
from .test_commands import launch, program
from .test_data import TOKENIZER
from .test_grouped import FIXTURES

ROOT = Path(__file__).parents[1]
SECTIONS = (ROOT / "docs/walkthroughs.md").read_text().split("\n## ")[1:]
EXAMPLES = {
    "70b-on-2x3090": ("70b", "2xrtx3090"),
    "30b-int8-on-3x2080ti-22gb": ("30b", "3xrtx2080ti"),
    "7b-rank-128-on-2xv100": ("7b", "2xv100"),
    "13b-int8-on-3060-and-2060": ("13b", "rtx3060,rtx2060"),
}


@pytest.fixture(scope="module")
def folder(files, tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    for name, model in (("MODEL", files.untied), ("GPTQ_MODEL", FIXTURES / "gptq-4bit")):
        TOKENIZER.save_pretrained(shutil.copytree(model, root / name))
    rows = [{"instruction": f"Add {n}", "input": "", "output": str(2 * n)} for n in range(9)]
    (root / "rows.json").write_text(json.dumps(rows))
    (root / "sheet.csv").write_text(
        "Sums;\r\n\r\nQuestion;Answer\r\n1 + 6;007\r\n2;2\r\n", "utf-8-sig"
    )
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/research.md").read_text(), re.DOTALL)
    (root / "my_balance.py").write_text(code[1])
    return root


def test_the_walkthroughs_run_as_written(folder):
    def follow(section):
        script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).replace("\\\n", "")
        for name, *arguments in map(shlex.split, script.splitlines()):
            launch(program(name), *arguments, cwd=folder)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(follow, SECTIONS))
    for result in ("runs/mine/merged", "runs/sheet/loss.svg", "step.json"):
        assert (folder / result).exists()


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda file: file.stem)
def test_an_example_fits_its_cards_and_trains_a_tiny_model(folder, tmp_path, file):
    (shape, gpus), given = EXAMPLES[file.stem], parse(Options, ["--config", str(file)], "")
    full_size = {"model_name_or_path": write_config(tmp_path / "big", shape), "dataset_name": None}
    assert api.plan(**given | full_size, gpus=gpus)["fits"]
    model = tiny.write_model(tmp_path / "m", num_hidden_layers=32 if "partition" in given else 2)
    small = {"model_name_or_path": model, "dataset_name": tiny.write_rows(tmp_path / "rows", [9])}
    run = ended(
        2, small | {"config": file, "max_steps": 1, "output_dir": tmp_path / "run"}, tmp_path
    )
    assert "The adapter is in" in run.text

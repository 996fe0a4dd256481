"""The manual and the layout rules stay true."""

import ast
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.ranks import ROOT
from benchmarks.workloads import write_config

MAY_IMPORT = {
    "planning": set(),
    "kernels": set(),
    "data": {"planning"},
    "reporting": {"planning"},
    "model": {"kernels"},
    "storage": {"model", "kernels"},
    "runtime": {"planning", "kernels", "data", "reporting", "model", "storage"},
}


def test_the_option_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/write_options.py"))["page"]()
    assert (ROOT / "docs/options.md").read_text() == page


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=str)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_example_partitioner_runs_as_written(tmp_path):
    text = (ROOT / "docs/research.md").read_text()
    code, command = re.search(r"```python\n(.*?)```.*?```sh\n(.*?)```", text, re.DOTALL).groups()
    (tmp_path / "my_balance.py").write_text(code)
    write_config(tmp_path / "llama-3-8b", "8b")
    program, *arguments = shlex.split(command.replace("\\\n", ""))
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments, "--json"],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    assert json.loads(done.stdout)["partition"] == [23, 9]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    for file in (ROOT / "engine" / package).glob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        froms = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
        inside = {node.module.split(".")[0] for node in froms if node.level == 2}
        assert inside <= MAY_IMPORT[package] | {"config", "disk", "errors"}, file
        if package == "planning":
            assert not re.search(r"^\s*(import|from) torch", file.read_text(), re.MULTILINE), file

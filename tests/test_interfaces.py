"""alpaca-lora's command line, the trackers, and the Python API."""

import json
import shlex
import shutil
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.ranks import metrics
from engine import api
from engine.commands.resume import from_plain_adapter
from engine.config import Options
from engine.errors import UserError
from engine.reporting.trackers import Trackers, check_installed

from . import oracle, tiny
from .test_commands import launch, program
from .test_data import TOKENIZER

ALPACA_LORA = """
--base_model model --data_path rows.json --output_dir ./lora-alpaca --batch_size 4
--micro_batch_size 2 --num_epochs 2 --learning_rate 1e-4 --cutoff_len 512 --val_set_size 2
--lora_r 4 --lora_alpha 8 --lora_dropout 0.05 --lora_target_modules '[q_proj,v_proj]'
--train_on_inputs --add_eos_token False --group_by_length --prompt_template_name alpaca
--wandb_project '' --wandb_run_name first --wandb_watch false --resume_from_checkpoint old
"""


@pytest.fixture(scope="module")
def run(files, tmp_path_factory):
    root = tmp_path_factory.mktemp("alpaca")
    TOKENIZER.save_pretrained(shutil.copytree(files.untied, root / "model"))
    rows = [{"instruction": f"secret {n}", "input": "", "output": "x" * n} for n in range(1, 9)]
    (root / "rows.json").write_text(json.dumps(rows))
    old = tiny.write_adapter(root / "old", files.untied, target_modules=["q_proj", "v_proj"])
    torch.save(oracle.saved(old), old / "adapter_model.bin")
    (old / "adapter_model.safetensors").unlink()
    command = [program("stagetune"), "train", *shlex.split(ALPACA_LORA)]
    result = launch(*command, "--report_to", "tensorboard", cwd=root)
    return SimpleNamespace(folder=root / "lora-alpaca", out=result.out)


def test_an_alpaca_lora_command_runs(run):
    assert "4 examples per step, 4 steps, 2 epochs" in run.out
    assert "--group_by_length does nothing" in run.out
    assert "old holds only an adapter" in run.out
    assert {name.split(".")[-3] for name in oracle.saved(run.folder)} == {"q_proj", "v_proj"}


def test_another_programs_checkpoint_is_left_in_its_place(files, tmp_path):
    old = shutil.copytree(files.adapter, tmp_path / "checkpoint-500")
    with pytest.raises(UserError, match="give a new output_dir"):
        from_plain_adapter(
            Options(output_dir=str(tmp_path), resume_from_checkpoint=str(old)), print
        )


def test_tensorboard_holds_the_values_of_the_metrics_file(run):
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for tag, key in (
        ("train/loss", "loss"),
        ("train/grad_norm", "grad_norm"),
        ("eval/loss", "eval_loss"),
    ):
        expected = {line["step"]: line[key] for line in metrics(run.folder) if key in line}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)


def test_the_card_and_the_plot_name_no_rows_and_no_paths(run):
    card = (run.folder / "README.md").read_text()
    assert f"| Last validation loss | {metrics(run.folder)[-1]['eval_loss']:.4f} |" in card
    assert not any(words in card for words in ("secret", "rows.json", str(run.folder.parent)))
    assert len(ElementTree.parse(run.folder / "loss.svg").findall("{*}polyline")) == 2


def test_a_tracker_that_fails_does_not_stop_the_run(monkeypatch, tmp_path):
    logged, said = [], []

    def log(numbers, step):
        logged.append((step, numbers))
        raise OSError("offline")

    fake = SimpleNamespace(init=lambda **_: SimpleNamespace(log=log, finish=None), Settings=dict)
    monkeypatch.setitem(sys.modules, "wandb", fake)
    trackers = Trackers(Options(wandb_project="p"), tmp_path, 0, said.append)
    for step in (1, 2):
        trackers.log({"step": step, "loss": 2.0, "grad_norm": None, "ranks": []})
    assert logged == [(1, {"train/loss": 2.0})]
    assert said == ["wandb failed, and gets no more metrics: offline"]


def test_a_tracker_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(UserError, match="pip install trackio"):
        check_installed(Options(report_to=["trackio"]))


def test_the_api_trains_plans_and_gives_stages(options, files, tmp_path):
    api.train(**(given := options | {"output_dir": tmp_path}))
    oracle.assert_matches(given)
    assert api.plan(model_name_or_path=files.untied, gpus="2xt4", partition=[4, 1])[
        "partition"
    ] == [4, 1]
    with pytest.raises(UserError, match="Did you mean lora_r"):
        api.plan(lora_rank=1)

    rows = list(map(json.loads, files.rows.read_text().splitlines()))
    value = api.row(rows)
    for spec in api.stages(model_name_or_path=files.untied, init_adapter=files.adapter):
        value = spec.build()(value)
    stock = oracle.load(files.untied, files.adapter, "nf4")
    assert value.tolist() == pytest.approx(
        [oracle.summed_loss(stock, row).item() for row in rows], 1e-4
    )

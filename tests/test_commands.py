"""The commands as users start them. A rank is slow to start, so a launch proves several things."""

import base64
import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml
from huggingface_hub.errors import EntryNotFoundError
from transformers import LlamaConfig

from benchmarks import ranks
from benchmarks.ranks import ROOT, flags, free_port
from engine.commands.main import main
from engine.config import Options
from engine.errors import UserError
from engine.model import source
from engine.storage.run_folder import RunFolder

from . import oracle, tiny
from .test_data import TOKENIZER

TRAIN = ROOT / "launch" / "train.py"
PATIENCE_SECONDS = 240
GIB = 2**30


def program(name):
    return Path(sys.executable).with_name(name)


def deepspeed():
    return [program("deepspeed"), "--num_gpus", 2, "--master_port", free_port(), TRAIN]


@contextmanager
def started(*command, cwd=ROOT):
    """On the CPU. Whatever it leaves running is stopped."""
    process = psutil.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()


def launch(*command, cwd=ROOT, status=0):
    with started(*command, cwd=cwd) as process:
        out, err = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == status, out + err
    assert "Traceback" not in out + err
    return SimpleNamespace(out=out, err=err)


def only_error(result):
    [message] = [line for line in result.err.splitlines() if line.startswith("error: ")]
    assert (result.out + result.err).count(message) == 1
    return message.removeprefix("error: ")


def assert_trace(file, num_stages, num_micro_batches):
    """Each stage runs each micro-batch both ways, and the spans of a track do not overlap."""
    events = json.loads(file.read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert names == {stage: f"stage {stage}" for stage in range(num_stages)}
    work = {f"{way} {n}" for way in ("forward", "backward") for n in range(num_micro_batches)}
    for stage in names:
        assert {s["name"] for s in spans if (s["pid"], s["tid"]) == (stage, 0)} == work
    for track in {(span["pid"], span["tid"]) for span in spans}:
        times = sorted((s["ts"], s["dur"]) for s in spans if (s["pid"], s["tid"]) == track)
        assert all(start >= 0 and length >= 0 for start, length in times)
        assert all(start + length <= later for (start, length), (later, _) in pairwise(times))


@pytest.fixture
def stagetune(monkeypatch, capsys):
    """The command in this process, for what starts no rank."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["stagetune", *map(str, arguments)])
        monkeypatch.setattr(os, "environ", os.environ.copy())
        os.environ.pop("RANK", None)
        capsys.readouterr()
        found = 0
        try:
            main()
        except SystemExit as stop:
            found = stop.code
        result = capsys.readouterr()
        assert found == status, result
        return result

    return run


# Training


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    """A finished run on two stages, under DeepSpeed's launcher, started outside the repository."""
    folder = tmp_path_factory.mktemp("run")
    given = options | {"output_dir": folder / "out", "partition": "3,2", "schedule": "1f1b"}
    given["max_memory"] = "900TiB"
    result = launch(*deepspeed(), *flags(given), "--trace", "traces/step.json", cwd=folder)
    return SimpleNamespace(
        options=given,
        folder=given["output_dir"],
        plan=json.loads((given["output_dir"] / "plan.json").read_text()),
        trace=folder / "traces" / "step.json",
        out=result.out,
    )


def test_deepspeed_trains_like_the_oracle(run):
    oracle.assert_matches(run.options)
    assert [device["layers"] for device in run.plan["devices"]] == [[0, 1, 2], [3, 4]]
    assert {file.name for file in run.folder.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "README.md",
        "loss.svg",
        "checkpoint-2",
        "metrics.jsonl",
        "plan.json",
        "profile.json",
        "prompt_template.json",
        "resolved_config.yaml",
    }


def test_max_memory_does_not_make_a_real_card_larger(run):
    assert all(d["memory_bytes"] < psutil.virtual_memory().total for d in run.plan["devices"])


def test_one_rank_prints_plain_lines_into_a_pipe(run):
    assert run.out.count("8 examples per step, 2 steps, 1 epoch\n") == 1
    for line in ranks.metrics(run.folder):
        assert run.out.count(f"step {line['step']}/2  loss {line['loss']:.4f}") == 1
    assert "\x1b" not in run.out


def test_a_run_writes_a_trace_of_its_last_step(run):
    assert_trace(run.trace, 2, 2)  # 48 + 22 + 17 + 2 tokens, in rows of 64


def test_stagetune_train_repeats_a_run_from_its_resolved_config(run, tmp_path):
    (tmp_path / "engine.py").write_text("raise RuntimeError('not the engine that was meant')")
    config = run.folder / "resolved_config.yaml"
    command = [program("stagetune"), "train", "--num_gpus", 2]
    launch(*command, "--output_dir", "again", "--config", config, cwd=tmp_path)
    oracle.assert_matches(run.options | {"output_dir": tmp_path / "again"})
    again = yaml.safe_load((tmp_path / "again" / config.name).read_text())
    assert again == yaml.safe_load(config.read_text()) | {"output_dir": "again"}


def test_two_runs_start_side_by_side_on_ports_of_their_own(options, tmp_path):
    command = [program("stagetune"), "train", "--num_gpus", 2, *flags(options), "--output_dir"]
    with started(*command, tmp_path / "first") as first:
        launch(*command, tmp_path / "second")
        first.communicate(timeout=PATIENCE_SECONDS)
    assert first.returncode == 0
    assert [len(ranks.metrics(tmp_path / name)) for name in ("first", "second")] == [2, 2]


def test_the_launcher_gets_only_the_visible_cards(monkeypatch):
    calls = []
    monkeypatch.setattr(os, "environ", os.environ | {"CUDA_VISIBLE_DEVICES": "2,3"})
    monkeypatch.setattr(os, "execv", lambda _, arguments: calls.extend(arguments))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(sys, "argv", ["stagetune", "train"])
    main()
    (world,) = (each.partition("=")[2] for each in calls if each.startswith("--world_info"))
    assert json.loads(base64.urlsafe_b64decode(world)) == {"localhost": ["2", "3"]}


def test_torchrun_trains_like_the_oracle(options, tmp_path):
    given = options | {"output_dir": tmp_path, "num_stages": 2}
    address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    launch(program("torchrun"), "--nproc_per_node", 2, *address, TRAIN, *flags(given))
    oracle.assert_matches(given)


def test_plain_python_trains_like_the_oracle_into_a_default_folder(options, tmp_path):
    launch(sys.executable, TRAIN, *flags(options), cwd=tmp_path)
    oracle.assert_matches(options | {"output_dir": tmp_path / "runs" / "untied-rows"})


# Bad input


def test_a_mistake_that_every_rank_meets_is_printed_once():
    result = launch(*deepspeed(), "--lora_rank", 8, status=2)
    assert only_error(result) == "There is no option lora_rank. Did you mean lora_r?"


def test_a_model_without_data_is_not_the_demo(files):
    result = launch(sys.executable, TRAIN, "--model_name_or_path", files.untied, status=2)
    assert only_error(result).startswith("dataset_name is missing.")


def test_a_finished_run_is_never_overwritten(run):
    """Only rank 0 meets this mistake."""
    before = {file: file.read_bytes() for file in run.folder.rglob("*.*")}
    result = launch(program("stagetune"), "train", "--num_gpus", 2, *flags(run.options), status=2)
    assert only_error(result).startswith(f"output_dir: {run.folder} already holds adapter_model")
    assert {file: file.read_bytes() for file in run.folder.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_name_or_path": "absent/model"}, "model_name_or_path: absent/model is not a"),
        ({"model_name_or_path": "."}, "model_name_or_path: . has no config.json"),
        ({"dataset_name": "absent.jsonl"}, "dataset_name: there is no file or folder absent.jsonl"),
        ({"dataset_name": "bad.jsonl"}, "bad.jsonl, line 2: token id 211 is outside"),
        ({"partition": "3,3"}, "partition 3,3 adds up to 6, but the model has 5 layers"),
        ({"num_stages": 3}, "num_stages 3 does not divide the 2 GPUs"),
        ({"gpus": "rtx309"}, "gpus: no card is called 'rtx309'. Did you mean rtx3090?"),
        ({"matmul": "fp8"}, "matmul fp8 needs cards of compute capability 8.9 or more, and one of"),
        ({"matmul": "int8"}, "matmul int8 needs a 16-bit dtype"),
        ({"profile": "bad.jsonl"}, "profile: cannot read bad.jsonl"),
        ({"trace": "bad.jsonl/trace.json"}, "Cannot write to bad.jsonl/trace.json"),
    ],
)
def test_bad_input_ends_in_one_message(stagetune, options, tmp_path, monkeypatch, changes, message):
    """`plan` reads its inputs through the same `Job` as `train`."""

    def empty_hub(*_, **__):
        raise EntryNotFoundError("not here")

    monkeypatch.setattr(source, "hf_hub_download", empty_hub)
    monkeypatch.chdir(tmp_path)
    tiny.write_lines(tmp_path / "bad.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 211]}])
    result = stagetune("plan", *flags(options | {"gpus": "2xrtx3090"} | changes), status=2)
    assert only_error(result).startswith(message)
    assert (result.out, result.err.count("\n")) == ("", 1)


def test_help_and_mistakes_that_need_no_rank(stagetune):
    assert stagetune().out == stagetune("--help").out
    assert stagetune().out.startswith("usage: stagetune COMMAND")
    assert "--num_gpus" in stagetune("train", "--help").out
    assert "--gpus" in stagetune("plan", "-h").out
    assert only_error(stagetune("trian", status=2)) == "There is no command trian."
    assert only_error(stagetune("plan", status=2)) == "model_name_or_path is missing."
    result = stagetune("train", "--num_gpus", 0, status=2)
    assert only_error(result) == "num_gpus must be at least 1, not 0."


def test_the_launch_script_has_help():
    assert "--lora_r" in launch(sys.executable, TRAIN, "--help").out


def test_output_dir_is_checked_before_anything_loads(files):
    with pytest.raises(UserError, match=r"already holds config\.json"):
        RunFolder(str(files.untied))
    for path in (files.rows, files.rows / "run"):
        with pytest.raises(UserError, match=r"rows\.jsonl is a file, not a folder"):
            RunFolder(str(path))


def test_two_runs_cannot_share_a_folder(tmp_path):
    folder = tmp_path / "new"
    first, second = RunFolder(str(folder)), RunFolder(str(folder))
    first.begin(Options(), None, {}, 0)
    first.metrics.add({"step": 1})
    for attempt in (lambda: second.begin(Options(), None, {}, 0), lambda: RunFolder(str(folder))):
        with pytest.raises(UserError, match="another run is writing"):
            attempt()
    first.close()
    assert ranks.metrics(folder) == [{"step": 1}]


# Planning


@pytest.fixture(scope="module")
def llama_7b(tmp_path_factory):
    """The flag for a folder with nothing but Llama 2 7B's config.json."""
    folder = tmp_path_factory.mktemp("llama")
    LlamaConfig(max_position_embeddings=4096).save_pretrained(folder)
    return f"--model_name_or_path={folder}"


def test_plan_prints_only_json(llama_7b):
    result = launch(program("stagetune"), "plan", llama_7b, "--gpus", "rtx3060,rtx3090", "--json")
    plan = json.loads(result.out)
    assert result.err == ""
    assert plan["fits"] is True
    assert plan["schedule"] in ("1f1b", "interleaved", "v")
    assert plan["tokens_per_second"] == pytest.approx(32 * 2048 / plan["step_seconds"])
    assert plan["num_weights"] - plan["num_trainable"] == 6_738_415_616
    assert list(plan["speedup_by_matmul"]) == ["int8"]
    assert 1.2 < plan["speedup_by_matmul"]["int8"] < 3
    small, large = plan["devices"]
    assert (small["name"], large["name"]) == ("rtx3060", "rtx3090")
    assert sorted(small["layers"] + large["layers"]) == list(range(32))
    assert len(small["layers"]) < len(large["layers"])
    assert small["weight_bytes"] < small["peak_bytes"] <= 12 * GIB
    assert large["weight_bytes"] < large["peak_bytes"] <= 24 * GIB


def test_the_plan_table_and_its_trace(stagetune, options, tmp_path):
    given = options | {"gpus": "rtx3090,t4", "partition": "4,1", "trace": tmp_path / "step.json"}
    given |= {"val_set_size": 2, "max_length": 100, "max_steps": 5}
    text = stagetune("plan", *flags(given)).out
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "8 examples per step, 5 steps, 2.5 epochs" in lines
    assert "10 examples, and 2 for validation; 1 row cut at max_length, 0 dropped" in text
    table = lines.index("rank card holds recomputed peak GiB of busy")
    assert lines[table + 1].startswith("0 rtx3090 embedding, 0-3 0 of 4 1.3 23.6")
    assert lines[table + 2].startswith("1 t4 4, head 0 of 1 1.3 14.6")
    plan = json.loads(stagetune("plan", *flags(given), "--json").out)
    assert f"{plan['tokens_per_second']:,.0f} tokens/s" in text
    assert_trace(given["trace"], 2, plan["num_micro_batches"])


def test_a_plan_that_does_not_fit_says_what_would(stagetune, llama_7b):
    def plan(*changes):
        given = [
            llama_7b,
            "--gpus=2xrtx2060",
            "--quantization=none",
            "--batch_size=4",
            "--offload=none",
            *changes,
        ]
        return stagetune("plan", *given).out

    refused = json.loads(plan("--json"))
    assert refused["fits"] is False
    assert refused["advice"] in plan()
    _, nf4, *_, cards, size = refused["advice"].split("would fit: ")[1].split("; ")
    assert nf4 == "quantization nf4"
    for cure in (
        "--quantization=nf4",
        f"--gpus={cards.removesuffix(' cards')}xrtx2060",
        f"--max_memory={size.removesuffix(' GiB on each card.')}GiB",
    ):
        assert json.loads(plan(cure, "--json"))["fits"], cure


def test_plan_replays_the_profile_of_a_run(stagetune, run):
    given = [*flags(run.options), "--profile", run.folder / "profile.json", "--json"]
    given = [flag for flag in given if "max_memory" not in str(flag)]
    assert json.loads(stagetune("plan", *given).out) == run.plan
    assert run.plan["timings"] == "measured"
    three = json.loads(stagetune("plan", *given, "--gpus=3xcpu", "--partition=2,2,1").out)
    assert [device["layers"] for device in three["devices"]] == [[0, 1], [2, 3], [4]]
    result = stagetune("plan", *given, "--gpus", "t4,t4", status=2)
    assert only_error(result) == "gpus: the profile has no t4, only cpu."
    result = stagetune("plan", *given, "--quantization", "int8", status=2)
    assert only_error(result) == "profile was taken with quantization nf4, but this run has int8."


# Previewing


def test_preview_marks_what_is_supervised_and_clear_forgets_it(stagetune, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    LlamaConfig().save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    (tmp_path / "d.csv").write_text("prompt,completion\n[b]q,A\nr,\ns,long answer\n")
    given = [
        "--model_name_or_path",
        tmp_path,
        "--dataset_name",
        tmp_path / "d.csv",
        "--max_length=8",
    ]
    text = stagetune("preview", *given).out
    assert "Example 1: 7 tokens, 2 supervised (in [[ ]])\n<s>[b]q[[A</s>]]\n" in text
    assert "<s>s[[long a]]\n" in text
    assert "cut at max_length: 1\nRows dropped with nothing to learn from: 1\n" in text
    lines = stagetune("preview", *given, "--json", "--val_set_size=1").out.splitlines()
    first, _ = map(json.loads, lines)
    assert first["labels"] == [-100] * 5 + first["input_ids"][5:]
    assert (tmp_path / "stagetune").exists()
    stagetune("clear")
    assert not (tmp_path / "stagetune").exists()

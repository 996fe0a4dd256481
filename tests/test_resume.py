"""Checkpoints: whole or not at all, free of the layout, and held to the run that wrote them."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import soak
from benchmarks.ranks import metrics
from engine import disk
from engine.model import source
from engine.storage.checkpoints import Damaged, checkpoints_in, read_checkpoint

from . import faults, oracle, tiny
from .running import ended

FIXTURE = Path(__file__).with_name("fixtures") / "run-1"


def steps_kept(folder):
    return sorted(step for step, _ in checkpoints_in(folder))


def assert_same_adapter(folder, other, tolerance=0):
    found, expected = oracle.saved(folder), oracle.saved(other)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * tensor.norm(), name


@pytest.fixture(scope="module")
def whole(options, tmp_path_factory):
    """An unbroken run of three shuffled epochs, with three steps in each."""
    root = tmp_path_factory.mktemp("whole")
    given = {name: value for name, value in options.items() if name != "batch_size"}
    given |= {"optim": "adamw", "learning_rate": 1e-3, "lr_scheduler_type": "cosine"}
    given |= {"shuffle": True, "per_device_train_batch_size": 2, "max_steps": 9}
    given |= {"val_set_size": 2, "save_steps": 1, "save_total_limit": 9, "partition": "3,2"}
    ended(2, given | {"output_dir": root / "run"}, root)
    return SimpleNamespace(options=given, folder=root / "run")


@pytest.fixture
def stopped(whole, tmp_path):
    """The options of that run, as it stood in the middle of epoch 2, one step past a checkpoint."""
    folder = shutil.copytree(whole.folder, tmp_path / "run")
    (folder / "adapter_model.safetensors").unlink()
    for step in range(6, 10):
        shutil.rmtree(folder / f"checkpoint-{step}")
    lines = (folder / "metrics.jsonl").read_text().splitlines(True)
    (folder / "metrics.jsonl").write_text("".join(lines[:7]) + lines[7][:9])
    return whole.options | {"output_dir": folder}


def test_the_same_command_ends_as_the_unbroken_run_does(whole, stopped, tmp_path):
    assert "Going on from" in ended(2, stopped, tmp_path).text
    assert_same_adapter(stopped["output_dir"], whole.folder)
    ours, theirs = (
        [(line["step"], line.get("loss"), line.get("eval_loss")) for line in metrics(folder)]
        for folder in (stopped["output_dir"], whole.folder)
    )
    assert ours == theirs


def test_another_number_of_gpus_keeps_the_first_launchs_batch(whole, stopped, tmp_path):
    changes = {"partition": "2,2,1", "offload": "full", "save_steps": 4, "logging_steps": 2}
    ended(3, stopped | changes, tmp_path)
    assert_same_adapter(stopped["output_dir"], whole.folder, 1e-5)


@pytest.mark.parametrize("changes", [{"optim": "adamw_8bit"}, {"dtype": "float16"}], ids=str)
def test_other_state_is_kept_too(options, files, tmp_path, changes):
    huge = {"a_gain": 2e4, "b_size": 0, "layers_to_transform": [0], "target_modules": ["v_proj"]}
    adapter = {"r": 32} if "optim" in changes else huge  # its loss scale must first come down
    given = options | changes | {"max_steps": 12, "save_steps": 11, "learning_rate": 1e-9}
    given["init_adapter"] = tiny.write_adapter(tmp_path / "start", files.untied, **adapter)
    ended(1, given | {"output_dir": tmp_path / "a"}, tmp_path)
    start = {"resume_from_checkpoint": tmp_path / "a" / "checkpoint-11"}
    ended(1, given | start | {"output_dir": tmp_path / "b"}, tmp_path)
    for name in ("adapter_model.safetensors", "optimizer.safetensors", "state.json"):
        first, second = ((tmp_path / run / "checkpoint-12" / name).read_bytes() for run in "ab")
        assert first == second


def test_a_checkpoint_is_a_stock_adapter(whole):
    model = oracle.load(whole.options["model_name_or_path"], whole.folder / "checkpoint-9", "nf4")
    rows = [json.loads(line) for line in whole.options["dataset_name"].read_text().splitlines()]
    held = [rows[index] for index in oracle.held_out(len(rows), 2)]
    assert oracle.mean_loss(model, held) == pytest.approx(metrics(whole.folder)[-1]["eval_loss"])


@pytest.mark.parametrize(
    "name",
    ["adapter_model.safetensors", "optimizer.safetensors", "state.json", "adapter_config.json"],
)
@pytest.mark.parametrize("harm", ["cut", "altered", "missing"])
def test_damage_to_any_file_is_seen(whole, tmp_path, name, harm):
    file = shutil.copytree(whole.folder / "checkpoint-5", tmp_path / "copy") / name
    content = file.read_bytes()
    place = content.rindex(b"5") if name.endswith("json") and b"5" in content else -9
    file.write_bytes(
        content[:-9] if harm == "cut" else content[:place] + b"4" + content[place + 1 :]
    )
    if harm == "missing":
        file.unlink()
    with pytest.raises(Damaged, match=name):
        read_checkpoint(file.parent)


def test_the_checkpoint_before_a_damaged_one_is_used(whole, stopped, tmp_path):
    folder = stopped["output_dir"]
    (folder / "checkpoint-5" / "optimizer.safetensors").write_bytes(b"")
    text = ended(2, stopped, tmp_path).text
    assert "checkpoint-5 is damaged" in text
    assert f"Going on from {folder / 'checkpoint-4'}" in text
    assert_same_adapter(folder, whole.folder)
    assert read_checkpoint(folder / "checkpoint-5").state.step == 5


def test_a_change_that_would_alter_the_result_is_refused(files, stopped, tmp_path):
    before = {file: file.read_bytes() for file in stopped["output_dir"].rglob("*.*")}
    changes = {"seed": 7, "max_steps": 20, "model_name_or_path": files.tied}
    changes["dataset_name"] = tiny.write_rows(tmp_path / "other.jsonl", tiny.LENGTHS[::-1])
    message = ended(2, stopped | changes, tmp_path, status=2).error()
    for words in ("seed was 42, and is now 7", "was 9, and is now 20", "model's weights", "data"):
        assert words in message
    assert {file: file.read_bytes() for file in stopped["output_dir"].rglob("*.*")} == before


def test_inputs_that_only_moved_are_the_same(whole, stopped, tmp_path):
    moved = {"dataset_name": shutil.copy(stopped["dataset_name"], tmp_path / "moved.json")}
    moved["model_name_or_path"] = shutil.copytree(stopped["model_name_or_path"], tmp_path / "m")
    ended(2, stopped | moved, tmp_path)
    assert_same_adapter(stopped["output_dir"], whole.folder)


def test_a_new_folder_may_change_the_rate_and_the_length(whole, tmp_path):
    given = whole.options | {
        "output_dir": tmp_path / "more",
        "resume_from_checkpoint": whole.folder,
    }
    assert "Raise max_steps" in ended(2, given, tmp_path, status=2).error()
    ended(2, given | {"max_steps": 11, "learning_rate": 0}, tmp_path)
    assert [line["step"] for line in metrics(tmp_path / "more") if "loss" in line] == [10, 11]
    assert_same_adapter(tmp_path / "more", whole.folder)


def on_a_hub(snapshots, newest):
    """The Hub, where the model's main branch is at the commit `newest`."""

    def download(name, filename, revision=None, dry_run=False):
        if not (file := snapshots / (revision or newest) / filename).exists():
            raise source.EntryNotFoundError(filename)
        return (
            SimpleNamespace(file_size=10**15, will_download=newest == "huge") if dry_run else file
        )

    source.hf_hub_download = download


def test_the_recorded_commit_is_used_after_the_hub_has_moved_on(options, files, tmp_path):
    for commit, model in (("old", files.untied), ("new", files.tied), ("huge", files.tied)):
        shutil.copytree(model, tmp_path / commit)
    given = options | {"model_name_or_path": "some/model", "save_steps": 1}
    given["output_dir"] = folder = tmp_path / "run"
    refused = ended(2, given, tmp_path, partial(on_a_hub, tmp_path, "huge"), status=2)
    assert refused.error().startswith("Downloading some/model needs")
    ended(1, given, tmp_path, partial(on_a_hub, tmp_path, "old"))
    shutil.rmtree(folder / "checkpoint-2")
    (folder / "adapter_model.safetensors").unlink()
    ended(1, given, tmp_path, partial(on_a_hub, tmp_path, "new"))
    oracle.assert_matches(options | {"output_dir": folder})


def test_old_checkpoints_are_pruned_but_for_the_best(options, tmp_path):
    given = options | {"output_dir": tmp_path, "max_steps": 8, "val_set_size": 3}
    ended(1, given | {"save_steps": 1, "eval_steps": 1, "learning_rate": 20}, tmp_path)
    _, best = min((x["eval_loss"], x["step"]) for x in metrics(tmp_path) if "eval_loss" in x)
    assert best < 6
    assert steps_kept(tmp_path) == [best, 6, 7, 8]


def test_a_disk_that_fills_for_a_while_loses_nothing(whole, tmp_path):
    given = whole.options | {"output_dir": tmp_path / "run", "save_steps": 2, "save_total_limit": 1}
    text = ended(2, given, tmp_path, partial(faults.disk_fills, 3, 4)).text
    assert "Step 4 is not saved, and saving will be tried again" in text
    assert "No space left on device" in text
    assert_same_adapter(tmp_path / "run", whole.folder)
    assert [x["step"] for x in metrics(tmp_path / "run")] == [
        x["step"] for x in metrics(whole.folder)
    ]


def test_a_disk_that_stays_full_keeps_the_last_checkpoint(whole, tmp_path):
    folder = tmp_path / "run"
    given = whole.options | {"output_dir": folder, "save_total_limit": 1, "stall_seconds": 1}
    full = ended(2, given, tmp_path, partial(faults.disk_fills, 5, 999), status=2)
    assert "Make room, and run the same command again" in full.error()
    assert steps_kept(folder) == [2]
    assert not list(folder.glob(".*"))
    ended(2, given, tmp_path)
    assert_same_adapter(folder, whole.folder)


def nearly_full():
    disk.free_bytes = lambda path: 10**5


def test_room_is_checked_before_weights_load(options, tmp_path):
    run = ended(1, options | {"output_dir": tmp_path / "run"}, tmp_path, nearly_full, status=2)
    assert run.text.startswith("error: The checkpoints and the adapter need")


def test_a_run_of_bad_steps_stops_with_the_last_good_checkpoint(whole, tmp_path):
    given = whole.options | {"output_dir": tmp_path, "max_steps": 40, "save_total_limit": 1}
    run = ended(2, given | {"val_set_size": 0}, tmp_path, partial(faults.bad_gradients_from, 3), 2)
    assert "step 3 skipped" in run.text
    assert run.error().startswith("25 steps in a row")
    assert steps_kept(tmp_path) == [2]
    assert all(t.isfinite().all() for t in oracle.saved(tmp_path / "checkpoint-2").values())


def test_a_checkpoint_of_format_1_goes_on_to_the_end_that_it_had(tmp_path):
    """The fixture holds its own model and rows, and the adapter with which its run ended."""
    folder = tmp_path / "run"
    shutil.copytree(FIXTURE / "checkpoint-2", folder / "checkpoint-2")
    given = {"model_name_or_path": FIXTURE / "model", "dataset_name": FIXTURE / "rows.jsonl"}
    text = ended(
        1, given | {"config": FIXTURE / "options.yaml", "output_dir": folder}, tmp_path
    ).text
    assert "Going on from" in text
    assert_same_adapter(folder, FIXTURE, 1e-4)


def test_a_short_soak(tmp_path):
    same, changing = soak.compare(4, tmp_path)
    assert (same["kills"], same["error"], same["same_lines"]) == (4, 0, True)
    assert (changing["kills"], changing["same_lines"]) == (4, True)
    assert changing["error"] < 1e-3

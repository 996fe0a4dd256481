"""Preference pairs: their forms, and DPO against TRL's."""

import json
import math
import random
import shutil

import pytest
from datasets import Dataset

from benchmarks.ranks import metrics, train_each

from . import oracle, tiny
from .running import ended
from .test_data import TOKENIZER, chat, prepared, refused, shown
from .test_resume import assert_same_adapter

QUESTION, GOOD, BAD = chat("q")["messages"], *(chat("q", a)["messages"][1:] for a in "ab")
AS_CHAT = ["<s>[user]\nq<end>\n[assistant]\n{" + answer + "<end>\n}" for answer in "ab"]
AS_TEXT = ["<s>q:{ a</s>}", "<s>q:{ b</s>}"]


def sides(dataset, index=0):
    return [shown(*sequence) for sequence in dataset.train.sequences(index)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q:", "chosen": " a", "rejected": " b"}, AS_TEXT),
        ({"chosen": "q: a", "rejected": "q: b"}, AS_TEXT),
        ({"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}, AS_CHAT),
        ({"prompt": json.dumps(QUESTION), "chosen": json.dumps(GOOD), "rejected": "b"}, AS_CHAT),
        ({"prompt": "q", "chosen": GOOD, "rejected": BAD}, AS_CHAT),
        ({"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, AS_CHAT),
        ({"prompt": "q", "chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, AS_CHAT),
        ({"messages": QUESTION, "chosen": GOOD[0], "rejected": BAD[0]}, AS_CHAT),
        (
            {
                "conversations": [{"from": "human", "value": "q"}],
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "b"},
            },
            AS_CHAT,
        ),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}, ["<s>{</s>}", "<s>{<end>}"]),
    ],
)
def test_the_forms_of_a_pair(row, expected):
    assert sides(prepared([row], train_on_inputs=True)) == expected


def test_only_the_last_answer_of_a_conversation_counts():
    before = chat("x", "y", "q")["messages"]
    chosen, _ = sides(prepared([{"chosen": before + GOOD, "rejected": before + BAD}]))
    assert chosen.count("{") == 1
    assert chosen.endswith("{a<end>\n}")


def test_answers_that_are_json_stay_text():
    row = {"instruction": "q", "chosen": '["a"]', "rejected": '{"b": 1}'}
    assert sides(prepared([row]))[0].endswith('### Response:\n{["a"]</s>}')


def test_a_pair_that_the_cut_makes_equal_is_dropped_and_counted():
    rows = [
        {"prompt": p, "chosen": "same a", "rejected": "same b"} for p in ("1234", "1", "123456789")
    ]
    dataset = prepared(rows, max_length=8)
    assert sides(dataset) == ["<s>1{same a}", "<s>1{same b}"]
    assert (len(dataset.train), dataset.num_dropped_rows, dataset.num_cut_rows) == (1, 2, 1)


def test_pairs_and_other_rows_do_not_mix():
    with refused("row 2: either every row is a preference pair, or none is"):
        prepared([{"text": "a"}, {"chosen": "q a", "rejected": "q b"}])


def words(draw, count):
    return "".join(draw.choices("abcdefgh ", k=count)).strip() or "a"


@pytest.fixture(scope="module")
def dpo(options, files, tmp_path_factory):
    root, draw = tmp_path_factory.mktemp("dpo"), random.Random(0)
    TOKENIZER.save_pretrained(model := shutil.copytree(files.untied, root / "model"))
    rows = [
        {"prompt": chat(words(draw, 9 * index))["messages"]}
        | {
            side: chat("", words(draw, draw.randint(2, 30)))["messages"][1:]
            for side in ("chosen", "rejected")
        }
        for index in range(6)
    ]
    given = options | {"model_name_or_path": model, "quantization": "none", "beta": 0.3}
    given |= {"dataset_name": tiny.write_lines(root / "pairs.jsonl", rows), "batch_size": 3}
    return given | {"max_steps": 4, "learning_rate": 0.2, "micro_batch_tokens": 256}


@pytest.fixture(scope="module")
def by_trl(dpo, tmp_path_factory):
    trl = pytest.importorskip("trl", "1.21")
    names = ("beta", "max_steps", "optim", "learning_rate", "lr_scheduler_type", "max_grad_norm")
    settings = trl.DPOConfig(
        tmp_path_factory.mktemp("trl"),
        **{name: dpo[name] for name in names},
        per_device_train_batch_size=dpo["batch_size"],
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    trainer = trl.DPOTrainer(
        oracle.load(dpo["model_name_or_path"], dpo["init_adapter"], "none"),
        args=settings,
        train_dataset=Dataset.from_list(
            list(map(json.loads, dpo["dataset_name"].read_text().splitlines()))
        ),
        processing_class=type(TOKENIZER).from_pretrained(
            dpo["model_name_or_path"], pad_token="<unk>"
        ),
    )
    trainer.train()
    return trainer.state.log_history[:-1], oracle.get_peft_model_state_dict(trainer.model)


@pytest.mark.parametrize(
    ("num_ranks", "layout"),
    [(1, {"share_prefixes": False}), (1, {}), (2, {"partition": "3,2"}), (2, {"num_stages": 1})],
    ids=str,
)
def test_dpo_matches_trl(dpo, by_trl, tmp_path, num_ranks, layout):
    train_each(num_ranks, [dpo | layout | {"output_dir": tmp_path}], gpu=False)
    lines, (history, expected) = metrics(tmp_path), by_trl
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in lines] == pytest.approx([h[key] for h in history], rel=1e-3)
    assert max(oracle.update_errors(dpo, oracle.saved(tmp_path), expected).values()) < 1e-3


def test_the_reference_is_still_the_starting_model_after_a_resume(dpo, tmp_path):
    given = dpo | {"save_steps": 2, "val_set_size": 2, "offload": "full"}
    ended(1, given | {"output_dir": tmp_path / "a"}, tmp_path)
    start = {"resume_from_checkpoint": tmp_path / "a" / "checkpoint-2"}
    ended(1, given | start | {"output_dir": tmp_path / "b"}, tmp_path)
    assert_same_adapter(tmp_path / "a", tmp_path / "b")
    assert metrics(tmp_path / "a")[-1]["eval_loss"] == metrics(tmp_path / "b")[-1]["eval_loss"]
    other = tiny.write_adapter(tmp_path / "other", dpo["model_name_or_path"], b_size=0)
    changed = given | start | {"output_dir": tmp_path / "c", "init_adapter": other}
    assert "DPO's reference, changed" in ended(1, changed, tmp_path, status=2).error()

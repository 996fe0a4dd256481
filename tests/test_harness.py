"""lm-eval's tasks through the pipeline, against its own transformers back end."""

import json

import pytest
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

from . import oracle, tiny
from .running import ended
from .test_data import TOKENIZER
from .test_using import stock_greedy

TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label", "num_fewshot": 1},
    "loglikelihood": {"doc_to_target": "first"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
    "generate_until": {
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["e", "7"], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("harness"), vocab_size=len(TOKENIZER))
    TOKENIZER.save_pretrained(folder)
    return folder


def test_each_kind_of_task_gives_the_score_of_lm_evals_own_back_end(model, files, tmp_path):
    """Some texts are longer than max_length, and every other answer is the model's own."""
    stock, rows = oracle.load(model, files.adapter, "nf4").eval(), []
    for n in range(12):
        text = f"{'Why, ' * n}and is it {n}?"
        answer = TOKENIZER.decode(stock_greedy(stock, text, 6), skip_special_tokens=True)
        answer = answer.split("e")[0].split("7")[0] * (n % 2)
        rows.append({"text": text, "choices": ["no", "yes", "x"], "label": n % 3})
        rows[-1] |= {"first": answer[:1] or "?", "answer": answer or "?"}
    data = {"data_files": {"test": str(tiny.write_lines(tmp_path / "rows.jsonl", rows))}}
    tasks = []
    for kind, own in TASKS.items():
        task = {"task": kind, "output_type": kind, "doc_to_text": "text", "test_split": "test"}
        task |= {"dataset_path": "json", "dataset_kwargs": data | {"cache_dir": str(tmp_path)}}
        (file := tmp_path / f"{kind}.yaml").write_text(json.dumps(task | own))
        tasks.append(str(file))

    given = {"model_name_or_path": model, "adapter": files.adapter, "tasks": ",".join(tasks)}
    text = ended(2, given | {"max_length": 48, "json": True}, tmp_path, command="evaluate").text
    found = json.loads(text.splitlines()[-1])["tasks"]
    theirs = HFLM(stock, tokenizer=TOKENIZER, max_length=48)
    expected = simple_evaluate(theirs, tasks=tasks, bootstrap_iters=0)["results"]
    assert 0 < found["generate_until"]["exact_match"] < 1
    assert 0 < found["loglikelihood"]["acc"] < 1
    for kind in TASKS:
        scores = {
            k.removesuffix(",none"): v for k, v in expected[kind].items() if type(v) is not str
        }
        scores = {name: value for name, value in scores.items() if isinstance(value, float)}
        assert scores
        assert {name: found[kind][name] for name in scores} == pytest.approx(scores, 1e-4)


def test_a_task_that_cannot_be_read_ends_in_one_message(model, tmp_path):
    given = {"model_name_or_path": model, "tasks": "absent"}
    assert "tasks: " in ended(2, given, tmp_path, status=2, command="evaluate").error()

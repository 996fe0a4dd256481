"""Tables and texts as people save them, and the cache of their tokens."""

import json
import stat

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import Options, cache_folder
from engine.data import cache, readers
from engine.data.dataset import prepare, stored_rows
from engine.data.steps import Steps

from . import tiny
from .test_data import TOKENIZER, chat, make_tokenizer, read_rows, refused, texts

CLEAN = 'prompt,completion\n"a, b\nc",007\nd;e,NA\n'
EXPECTED = ["<s>a, b\nc{007</s>}", "<s>d;e{NA</s>}"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def loaded(name, tokenizer=TOKENIZER, advance=lambda count: None, **given):
    options = Options(dataset_name=name, **given)
    return prepare(stored_rows(options), tokenizer, tiny.VOCABULARY, options, advance)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", CLEAN),
        ("d.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("d.csv", 'Prompt; COMPLETION\n"a, b\nc";007\n;\n\n"d;e";NA'),
        ("d.csv", 'prompt, completion\n"a, b\nc", 007\nd;e, "NA"\n'),
        ("d.csv", "My data, 2026\n\n" + CLEAN),
        ("d.csv", ',prompt,completion,,\n0,"a, b\nc",007,,\n1,d;e,NA,,\n'),
        ("d.tsv", 'prompt\tcompletion\n"a, b\nc"\t007\nd;e\tNA\n'),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(folder, name, text):
    (folder / name).write_bytes(text.encode())
    assert texts(loaded(name).train) == EXPECTED


def test_parquet():
    rows = {"prompt": ["a, b\nc", "d;e"], "completion": ["007", "NA"]}
    datasets.Dataset.from_dict(rows).to_parquet("d.parquet")
    assert texts(loaded("d.parquet").train) == EXPECTED


def test_other_column_names_can_be_mapped(folder):
    (folder / "d.csv").write_text(CLEAN.replace("prompt,completion", "My Question,instruction"))
    columns = ["prompt=My Question", "completion=instruction"]
    assert texts(loaded("d.csv", dataset_columns=columns).train) == EXPECTED
    with refused("write 'question=prompt' as OURS=YOURS"):
        Options(dataset_columns=["question=prompt"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.csv", CLEAN + "f,g,h\n", "d.csv, line 5: 3 cells stand under 2 columns"),
        ("d.csv", CLEAN + '"f,g\nh,i\n', "d.csv, line 5: a cell's quotes do not match"),
        ("d.csv", CLEAN + "f\n", "d.csv, line 5: the columns with a value are ['prompt']"),
        ("d.csv", "Sums\nq,a\n", "d.csv starts 'Sums\\nq,a', and has no column among"),
        ("d.csv", "text,Text\n1,2\n", "d.csv, line 1: two columns are called text"),
        ("d.parquet", "text\n", "d.parquet is not Parquet"),
        ("d.xlsx", "PK", "d.xlsx must be unpacked or saved as"),
        ("d.json", '[{"text": "a"}]\n[]', "d.json, line 2: not valid JSON: Extra data"),
        ("d.json", '[{"text": "a"},\n', "d.json, line 2: not valid JSON"),
    ],
)
def test_a_bad_file_names_its_place(folder, name, text, message):
    (folder / name).write_text(text)
    with refused(message):
        loaded(name)


@pytest.mark.parametrize("shape", ['\n{"text": "%s"}', '[\n{"text": "%s"}]'])
@pytest.mark.parametrize("length", [101, 1000])
def test_a_row_past_the_limit_is_refused(folder, monkeypatch, shape, length):
    monkeypatch.setattr(readers, "MOST_ROW_CHARACTERS", 100)
    (folder / "d.json").write_text(shape % ("a" * length))
    with refused("d.json, line 2: a row may have 100 characters"):
        loaded("d.json")


@given(st.lists(st.text("a]\n,", max_size=12)), st.sampled_from([None, 0, 3]))
def test_an_array_is_read_whole_through_a_small_window(tmp_path_factory, values, indent):
    file, rows = tmp_path_factory.getbasetemp() / "window.json", [{"text": v} for v in values]
    file.write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "MOST_ROW_CHARACTERS", 50)
        assert [row for _, row in read_rows(file)] == rows


def test_a_text_file_is_one_text(folder, monkeypatch):
    monkeypatch.setattr(readers, "PASSAGE_CHARACTERS", 6)
    (folder / "d.txt").write_text("one\ntwo\n\nthree\nfour five\nsix")
    assert texts(loaded("d.txt", max_length=8).train) == [
        "{<s>one\ntwo}", "{\nthree\n}", "{four fiv}", "{e\n}", "{six</s>}",
    ]  # fmt: skip


@pytest.mark.parametrize(("train", "held"), [("d.csv", "test.jsonl"), (".", ".")])
def test_a_separate_validation_file(folder, train, held):
    (folder / "d.csv").write_text(CLEAN)
    tiny.write_lines(folder / "test.jsonl", [{"text": "v"}, {"prompt": "p", "completion": " "}])
    dataset = loaded(train, validation_file=held)
    assert (texts(dataset.train), texts(dataset.validation)) == (EXPECTED, ["{<s>v</s>}"])
    assert dataset.num_dropped_rows == 1


def test_tokens_are_reused_until_anything_that_decides_them_changes(folder):
    def tokenised(**changes):
        counts = []
        found = texts(loaded("d.csv", advance=counts.append, **changes).train)
        return sum(counts), found

    (folder / "d.csv").write_text(CLEAN)
    assert [tokenised(), tokenised(seed=1)] == [(2, EXPECTED), (0, EXPECTED)]
    for changes in (
        {"max_length": 9},
        {"train_on_inputs": True},
        {"tokenizer": make_tokenizer("$A")},
    ):
        count, found = tokenised(**changes)
        assert count == 2
        assert found != EXPECTED
    (folder / "d.csv").write_text(CLEAN.replace("007", "008"))
    assert tokenised() == (2, [text.replace("007", "008") for text in EXPECTED])


@pytest.mark.parametrize("name", ["tokens", "index.npz"])
def test_a_damaged_cache_is_made_again(folder, name):
    (folder / "d.csv").write_text(CLEAN)
    loaded("d.csv")
    [file] = cache_folder().glob(f"data/*/{name}")
    file.write_bytes(file.read_bytes()[:-8])
    assert texts(loaded("d.csv").train) == EXPECTED


def test_the_cache_is_private_and_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1)
    (folder / "d.csv").write_text(CLEAN)
    first = loaded("d.csv")
    loaded("d.csv", max_length=9)
    assert len(list(cache_folder().glob("data/*"))) == 1
    assert texts(first.train) == EXPECTED  # a run that uses a removed entry goes on
    assert stat.S_IMODE((cache_folder() / "data").stat().st_mode) == 0o700


def test_a_mix_is_split_first_and_then_repeated_or_thinned(folder):
    for name, count in (("a", 4), ("b", 8)):
        tiny.write_lines(folder / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(count)])
    dataset = loaded(None, dataset_mix=["a.jsonl=2", "b.jsonl=0.5"], val_set_size=4, seed=1)
    steps, every = Steps(dataset.train, 99, Options(), dataset.weights), texts(dataset.train)
    assert not set(every) & set(texts(dataset.validation))
    visits = np.bincount(np.concatenate([steps.indices(step) for step in range(1, 21)]))
    for text, count in zip(every, visits, strict=True):
        assert count == 40 if "a" in text else 10 <= count <= 12
    with refused("write 'a.jsonl=0' as NAME=WEIGHT"):
        Options(dataset_mix=["a.jsonl=0"])


def test_template_files_are_used_and_recorded(folder):
    (folder / "templates").mkdir()
    short = {"prompt_input": "{instruction}+{input}=", "prompt_no_input": "{instruction}="}
    (folder / "templates" / "short.json").write_text(json.dumps(short), encoding="utf-8-sig")
    tiny.write_lines(folder / "a.jsonl", [{"instruction": "a", "input": "b", "output": "c"}])
    dataset = loaded("a.jsonl", prompt_template_name="short")
    assert texts(dataset.train) == ["<s>a+b={c</s>}"]
    assert json.loads(dataset.template) == short | {"form": "alpaca", "end_token_id": 2}

    (folder / "t.jinja").write_text("{% for t in messages %}{{ t.content }}<end>{% endfor %}")
    tiny.write_lines(folder / "b.jsonl", [chat("a", "b")])
    dataset = loaded("b.jsonl", make_tokenizer(template=None), chat_template_path="t.jinja")
    assert texts(dataset.train) == ["a<end>{b<end>}"]
    assert json.loads(dataset.template).items() >= {("form", "chat"), ("end_token_id", 3)}
    with refused("only {instruction} and {input} stand in braces"):
        loaded("a.jsonl", prompt_template_name="t.jinja")

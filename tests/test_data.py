"""From files to rows, examples, steps and micro-batches."""

import json
import re
from itertools import pairwise

import datasets
import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from engine.config import Options
from engine.data.dataset import prepare
from engine.data.files import StoredRows
from engine.data.forms import IGNORED, Reader, tokenise
from engine.data.micro_batches import MicroBatcher
from engine.data.steps import Steps
from engine.errors import UserError

from . import tiny
from .plans import llama

TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}[{{ turn.role }}]\n{{ turn.content }}"
    "{% if 'tool_calls' in turn %}call {{ turn.tool_calls[0].function.name }}{% endif %}"
    "<end>\n{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
PREAMBLE = "Write a response that appropriately completes the request.\n\n"


def make_tokenizer(adds="<s> $A", template=TEMPLATE, **special):
    """A token for each character. As in Llama, it adds BOS, and its template writes one too."""
    pieces = ["<unk>", "<s>", "</s>", "<end>", "\n", *map(chr, range(32, 127))]
    core = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(pieces[:4])
    core.post_processor = processors.TemplateProcessing(
        adds, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template, **special
    )


TOKENIZER = make_tokenizer()


def shown(ids, labels):
    """The text, with braces around each supervised stretch."""
    assert all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True))
    pieces = TOKENIZER.convert_ids_to_tokens(list(ids))
    marked = (p if x == IGNORED else f"{{{p}}}" for p, x in zip(pieces, labels, strict=True))
    return "".join(marked).replace("}{", "")


def encode(row, tokenizer, train_on_inputs):
    return tokenise([Reader(tokenizer).read(row)], tokenizer, train_on_inputs)[0]


def read_rows(name, **options):
    return StoredRows(Options(**options), "dataset_name", str(name))


def encoded(row, tokenizer=TOKENIZER, train_on_inputs=False):
    return shown(*encode(row, tokenizer, train_on_inputs)[:2])


def chat(*contents):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": c} for i, c in enumerate(contents)]}


def prepared(rows, tokenizer=TOKENIZER, **options):
    placed = ((f"row {number}", row) for number, row in enumerate(rows, 1))
    return prepare([(placed, 1)], tokenizer, tiny.VOCABULARY, Options(dataset_name="D", **options))


def texts(examples):
    return [shown(*example) for example in examples]


def refused(message):
    return pytest.raises(UserError, match=re.escape(message))


# Forms


@pytest.mark.parametrize("blank", [{}, {"input": ""}, {"input": " "}, {"input": None}])
def test_alpaca_without_input(blank):
    assert encoded({"instruction": "Add", "output": "Four", "id": 3} | blank) == (
        f"<s>Below is an instruction that describes a task. {PREAMBLE}"
        "### Instruction:\nAdd\n\n### Response:\n{Four</s>}"
    )


def test_alpaca_with_input():
    assert encoded({"instruction": "Add {x}", "input": "2, 2", "output": 4}) == (
        "<s>Below is an instruction that describes a task, paired with an input that provides "
        f"further context. {PREAMBLE}"
        "### Instruction:\nAdd {x}\n\n### Input:\n2, 2\n\n### Response:\n{4</s>}"
    )


def test_only_assistant_turns_are_supervised_with_no_generation_tags():
    row = chat("a", "b", "b", "a", "c")
    row["messages"].insert(0, {"role": "system", "content": "b"})
    assert encoded(row) == (
        "<s>[system]\nb<end>\n[user]\na<end>\n[assistant]\n{b<end>}\n"
        "[user]\nb<end>\n[assistant]\n{a<end>}\n[user]\nc<end>\n"
    )
    stock = TOKENIZER.apply_chat_template(row["messages"], return_dict=True)["input_ids"]
    assert encode(row, TOKENIZER, False).input_ids.tolist() == stock


def test_a_turn_may_hold_only_tool_calls():
    row = chat("a", None)
    row["messages"][1]["tool_calls"] = [{"name": "f"}]
    assert encoded(row) == "<s>[user]\na<end>\n[assistant]\n{call f<end>}\n"


@pytest.mark.parametrize("row", [chat("a", "b"), {"instruction": "a", "output": "b"}])
def test_train_on_inputs_supervises_everything(row):
    whole = re.sub("[{}]", "", encoded(row))
    assert encoded(row, train_on_inputs=True) == f"{{{whole}}}"


@pytest.mark.parametrize("text", ["hi", "<s>hi", "hi</s>", "<s>hi</s>"])
@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
def test_text_has_one_bos_and_one_eos(text, adds):
    assert encoded({"text": text}, make_tokenizer(adds)) == "{<s>hi</s>}"


@pytest.mark.parametrize("pad", [None, "</s>", "<end>"])
def test_the_end_token_is_supervised_whatever_pads(pad):
    tokenizer = make_tokenizer(pad_token=pad)
    assert encoded({"instruction": "a", "output": "b"}, tokenizer).endswith("\n{b</s>}")
    assert encoded(chat("a", "b"), tokenizer).endswith("\n{b<end>}\n")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [5, 6, 7]}, [[5, 6, 7], [5, 6, 7]]),
        ({"input_ids": [5, 6, 7], "labels": [-100, 9, 7]}, [[5, 6, 7], [-100, 9, 7]]),
        ({"input_ids": [0, 6, 7], "attention_mask": [0, 1, 1]}, [[6, 7], [6, 7]]),
        ({"input_ids": [5, 6], "text": "ignored"}, [[5, 6], [5, 6]]),
    ],
)
def test_tokenised_rows_are_used_as_they_are(row, expected):
    assert prepared([row], tokenizer=None).train[0].tolist() == expected


def test_names_may_be_in_another_case():
    assert encoded({"Instruction": "a", " INPUT ": "b", "Output": "c"}) == encoded(
        {"instruction": "a", "input": "b", "output": "c"}
    )
    turns = [{"Role": "User", "Content": "a"}, {"Role": "Assistant", "Content": "b"}]
    assert encoded({"Messages": turns}) == encoded(chat("a", "b"))


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ("hi", "a row must be a JSON object, not str"),
        ({"question": "a", "text": None}, "the columns with a value are ['question']"),
        ({"instruction": "a"}, "output is missing"),
        ({"instruction": "a", "output": ["b"]}, "output must be text, not list"),
        ({"text": "\ud83d"}, "the text holds half of a surrogate pair"),
        ({"messages": "hi"}, "messages must be a list"),
        ({"messages": ["hi"]}, "message 1 must be an object with a role and a content"),
        (chat("a", None), "message 2 must be an object with a role and a content"),
        (chat("a", [{"text": "b"}]), "in message 2, content must be text, not list"),
        ({"input_ids": "1 2"}, "input_ids must be a list of integers"),
        ({"input_ids": [1, 2.5]}, "input_ids must be a list of integers"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 values, input_ids 2"),
        ({"input_ids": [1, 211]}, "token id 211 is outside the model's vocabulary of 211"),
        ({"input_ids": [1, -100]}, "token id -100 is outside"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "token id -1 is outside"),
        ({"input_ids": [1, 2**32 + 1]}, "token id 4294967297 is outside"),
        ({"input_ids": [1, 2**70]}, "input_ids holds a number that is no token id"),
    ],
)
def test_a_bad_row_names_its_place(row, fault):
    with refused(f"row 2: {fault}"):
        prepared([{"text": "fine"}, row])


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        (None, "messages need a chat template"),
        ("{{ raise_exception('no users') }}", "the chat template failed: no users"),
        ("{{ messages | length }}", "message 2 cannot be found in the chat template's text"),
    ],
)
def test_a_template_that_cannot_serve(template, fault):
    with refused(f"row 1: {fault}"):
        prepared([chat("a", "b")], make_tokenizer(template=template))


def test_text_needs_a_tokenizer():
    with refused("row 1: the model has no tokenizer"):
        prepared([{"text": "a"}], tokenizer=None)


def test_a_tokenizer_may_be_larger_than_the_embedding():
    def prepare_text(text):
        return prepare([([("row 1", {"text": text})], 1)], TOKENIZER, 50, Options())

    assert texts(prepare_text("ABC").train) == ["{<s>ABC</s>}"]
    with refused("row 1: token id 70 is outside the model's vocabulary of 50"):
        prepare_text("a")


# Examples


def test_cut_and_dropped_rows_are_counted_and_a_cut_adds_no_end_token():
    rows = [chat("a", "b"), chat("a", "0123456789"), chat("a" * 30, "b"), chat("a"), {"text": " "}]
    dataset = prepared(rows, max_length=27)
    prompt = "<s>[user]\na<end>\n[assistant]\n"
    assert texts(dataset.train) == [prompt + "{b<end>}\n", prompt + "{0123}"]
    assert dataset.train.supervised.tolist() == [2, 4]
    assert (dataset.num_cut_rows, dataset.num_dropped_rows) == (1, 3)


def test_a_cut_alpaca_answer_has_no_end_token():
    row = {"instruction": "a", "output": "0123456789"}
    length = prepared([row]).train.lengths[0]
    for missing, ending in ((0, "{0123456789</s>}"), (1, "{0123456789}"), (7, "{0123}")):
        dataset = prepared([row], max_length=int(length - missing))
        assert texts(dataset.train)[0].endswith(ending)
        assert dataset.num_cut_rows == bool(missing)


def test_long_text_is_split_into_windows():
    dataset = prepared([{"text": "abcdefgh"}], max_length=4)
    assert texts(dataset.train) == ["{<s>abc}", "{defg}", "{h</s>}"]
    assert (dataset.num_cut_rows, dataset.num_dropped_rows) == (0, 0)


@pytest.mark.parametrize(("size", "num_held"), [(0, 0), (3, 3), (0.25, 3), (0.1, 1)])
def test_rows_are_held_out_before_windowing(size, num_held):
    rows = [{"text": letter * 10} for letter in "ABCDEFGHIJ"]
    dataset = prepared(rows, max_length=4, val_set_size=size)
    train, held = (
        set(re.findall("[A-J]", "".join(texts(side))))
        for side in (dataset.train, dataset.validation)
    )
    assert (len(train), len(held), train & held) == (10 - num_held, num_held, set())
    assert (len(dataset.train), len(dataset.validation)) == (30 - 3 * num_held, 3 * num_held)


def test_nothing_left_to_train_on():
    with refused("dataset_name: D holds no rows."):
        prepared([])
    with refused("none of the 2 rows of D has a supervised token within max_length 8"):
        prepared([chat("a", "b")] * 2, max_length=8)
    with refused("val_set_size holds out 2 of 2 usable rows"):
        prepared([chat("a", "b")] * 2, val_set_size=2)


# Files

ROWS = [{"text": "é\u2028a"}, {"text": "b\r\nc"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a Hub that holds nothing."""

    def load_dataset(name, config, split):
        raise FileNotFoundError(f"no {name} here\nand a second line")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return tmp_path


@pytest.mark.parametrize("name", ["d.json", "d.jsonl"])
@pytest.mark.parametrize(
    ("text", "places"),
    [
        (json.dumps(ROWS), ["line 1, row 1", "line 1, row 2"]),
        (
            "\ufeff\n" + json.dumps(ROWS, indent=1).replace("\n", "\r\n"),
            ["line 3, row 1", "line 6, row 2"],
        ),
        ("\n".join(LINES), ["line 1", "line 2"]),
        ("\ufeff" + "\r\n".join(LINES) + "\r\n", ["line 1", "line 2"]),
        (f"\n{LINES[0]}\n \n{LINES[1]}\n\n", ["line 2", "line 4"]),
    ],
)
def test_json_and_json_lines(folder, name, text, places):
    (folder / name).write_bytes(text.encode())
    expected = [(f"{name}, {place}", row) for place, row in zip(places, ROWS, strict=True)]
    assert list(read_rows(name)) == expected


def test_nan_is_an_empty_cell(folder):
    row = {"instruction": "a", "output": "b"}
    tiny.write_lines(folder / "d.jsonl", [row | {"input": float("nan")}])
    assert [encoded(found) for _, found in read_rows("d.jsonl")] == [encoded(row)]


def test_a_folder_is_read_in_name_order_without_its_held_out_files(folder):
    tiny.write_lines(folder / "b.JSONL", ROWS[1:])
    (folder / "a.json").write_text(json.dumps(ROWS[:1]))
    (folder / "README.md").write_text("About")
    (folder / "LICENSE.txt").write_text("Terms")
    for held_out in ("test.jsonl", "b_Validation-01.json"):
        tiny.write_lines(folder / held_out, ROWS)
    (folder / "._a.json").write_bytes(b"\x00\x05\x16\x07\xff")
    assert list(read_rows(".")) == [
        ("a.json, line 1, row 1", ROWS[0]),
        ("b.JSONL, line 1", ROWS[1]),
    ]


def test_a_hub_data_set(monkeypatch):
    """The Hub gives each turn the fields of all the others, as nulls."""
    rows = [chat("a", "b"), chat("c", "")]
    rows[1]["messages"][1]["tool_calls"] = [{"name": "f"}]
    hub = {("some/chats", "en", "part"): datasets.Dataset.from_list(rows)}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, config, split: hub[name, config, split]
    )
    rows = read_rows("some/chats", dataset_config="en", dataset_train_split="part")
    assert [(place, encoded(row)) for place, row in rows] == [
        ("some/chats, row 1", "<s>[user]\na<end>\n[assistant]\n{b<end>}\n"),
        ("some/chats, row 2", "<s>[user]\nc<end>\n[assistant]\n{call f<end>}\n"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b\n', "d.json, line 3: not valid JSON"),
        (b'[\n{"text": "a"}\n{"text": "b"}\n]', "d.json, line 3: not valid JSON"),
        (b"instruction,output\na,b\n", "d.json, line 1: not valid JSON"),
        (b'{"text": "\xe9"}', "d.json is not UTF-8 text"),
        (b"[" * 100_000, "d.json, from line 1: cannot be read"),
    ],
    ids=["line", "array", "csv", "latin-1", "deep"],
)
def test_a_bad_file_names_its_place(folder, content, message):
    (folder / "d.json").write_bytes(content)
    with refused(message):
        list(read_rows("d.json"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/absent.jsonl", "there is no file or folder data/absent.jsonl."),
        ("./absent", "there is no file or folder ./absent."),
        ("~absent/d.json", "there is no file or folder ~absent/d.json."),
        (".", "the folder . holds no .json, .jsonl,"),
        ("a/b", "a/b is not a file or folder, and the Hub did not give its train split: no a/b"),
    ],
)
def test_missing_data(folder, name, message):
    with refused(f"dataset_name: {message}"):
        list(read_rows(name))


# Steps and micro-batches


@pytest.fixture(scope="module")
def examples():
    """Example i holds token i + 1 first, and counts up from there. Odd ones have a prompt."""
    rows = []
    for index, length in enumerate(tiny.LENGTHS):
        ids, prompt = list(range(index + 1, index + 1 + length)), length // 2 * (index % 2)
        rows.append({"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]})
    return prepared(rows).train


def test_each_epoch_visits_every_example_once_in_a_new_order(examples):
    steps = Steps(examples, 5, Options(num_train_epochs=3))
    batches = [steps.indices(step).tolist() for step in range(1, steps.total + 1)]
    assert list(map(len, batches)) == [5, 5, 2] * 3
    epochs = np.concatenate(batches).reshape(3, 12).tolist()
    assert [sorted(epoch) for epoch in epochs] == [list(range(12))] * 3
    assert len({tuple(order) for order in [*epochs, range(12)]}) == 4
    # A step depends on the seed alone, not on the steps that were asked for before it.
    assert Steps(examples, 5, Options()).indices(5).tolist() == batches[4]
    assert Steps(examples, 5, Options(seed=1)).indices(5).tolist() != batches[4]


def test_file_order_without_shuffling(examples):
    steps = Steps(examples, 5, Options(shuffle=False))
    assert [steps.indices(step).tolist() for step in (3, 4)] == [[10, 11], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("options", "total"),
    [({}, 9), ({"num_train_epochs": 1.5}, 5), ({"num_train_epochs": 1, "max_steps": 7}, 7)],
)
def test_the_length_of_a_run(examples, options, total):
    assert Steps(examples, 5, Options(**options)).total == total


def test_memory_is_planned_for_the_longest_rows_though_they_come_last():
    rows = [{"input_ids": [5] * length} for length in [4] * 200 + [30, 40]]
    data = prepared(rows)
    steps = Steps(data.train, 2, Options(shuffle=False, num_train_epochs=1))
    workload = steps.workload(llama(), data.validation, False)
    assert (workload.lengths, workload.heaviest) == ((4, 4), (30, 40))
    assert workload.largest_row(128) == 70


def test_a_micro_batch_spelled_out():
    rows = [{"input_ids": [11, 12, 13], "labels": [-100, -100, 13]}, {"input_ids": [21, 22]}]
    [row] = MicroBatcher(64, 8, False, 1e9, 1, 0, 42).rows(prepared(rows).train, np.arange(2), 1)
    assert row.input_ids.tolist() == [[11, 12, 13, 21, 22, 0, 0, 0]]
    assert row.positions.tolist() == [0, 1, 2, 0, 1, 0, 0, 0]
    assert row.bounds.tolist() == [[0, 3, 5, 8]] * 2
    assert (row.supervised.tolist(), row.targets.tolist()) == ([1, 3], [13, 22])


@pytest.mark.parametrize("num_replicas", [1, 2, 5])
@pytest.mark.parametrize(("row_tokens", "multiple"), [(1, 1), (64, 16), (1000, 16)])
@pytest.mark.parametrize("indices", [list(range(12)), [9, 2, 4]])
def test_replicas_share_a_step_and_targets_stay_in_their_example(
    examples, num_replicas, row_tokens, multiple, indices
):
    seen = []
    for replica in range(num_replicas):
        batcher = MicroBatcher(row_tokens, multiple, False, 4096, num_replicas, replica, 42)
        for row in batcher.rows(examples, np.array(indices), 1):
            ids, expected = row.input_ids[0], {}
            assert len(ids) % multiple == 0
            assert len(ids) == row.bounds[0, -1] == len(row.positions) == len(row.dropout_keys)
            for start, end in pairwise(row.bounds[0].tolist()):
                if ids[start]:  # not the filler
                    seen.append(ids[start] - 1)
                    own_ids, labels = examples[seen[-1]].tolist()
                    assert ids[start:end].tolist() == own_ids
                    assert row.positions[start:end].tolist() == list(range(end - start))
                    expected |= {at: x for at, x in enumerate(labels[1:], start) if x != IGNORED}
            assert dict(zip(row.supervised.tolist(), row.targets.tolist(), strict=True)) == expected
    assert sorted(seen) == sorted(indices)

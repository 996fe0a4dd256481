"""`evaluate`, `generate`, `merge` and `export`, against the stock model in one process."""

import io
import json
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import datasets
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.ranks import metrics, train_each
from engine.commands.merge import export, merge
from engine.config import MergeOptions, Options
from engine.data.mmlu import read_questions
from engine.errors import UserError
from engine.storage import merging

from . import oracle, tiny
from .running import ended
from .test_commands import launch, program
from .test_data import TOKENIZER, chat
from .test_families import EXPERTS, FAMILIES, job_of, write_multimodal
from .test_grouped import FIXTURES, unpacked_by_us

PROMPTS = ["Hello there", "a", "The quick brown fox jumps over the lazy dog", "null", "[1, 2]"]


@pytest.fixture(scope="module")
def model(files, tmp_path_factory):
    folder = shutil.copytree(files.untied, tmp_path_factory.mktemp("using") / "model")
    TOKENIZER.save_pretrained(folder)
    return folder


def printed(num_ranks, command, options, folder):
    """With --json, nothing else is printed."""
    text = ended(num_ranks, options | {"json": True}, folder, command=command).text
    return [json.loads(line) for line in text.splitlines()]


def stock_greedy(stock, prompt, count=12):
    ids = torch.tensor([TOKENIZER(prompt)["input_ids"]])
    return (
        stock.eval()
        .generate(input_ids=ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
        .tolist()
    )


def greedy(num_ranks, options, folder):
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    given = {"prompts_file": folder / "prompts.txt", "raw": True, "temperature": 0}
    lines = printed(num_ranks, "generate", given | {"max_new_tokens": 12} | options, folder)
    return [line["token_ids"] for line in lines]


# Generating


@pytest.mark.parametrize(
    ("num_ranks", "layout"),
    [(1, {}), (2, {"batch_size": 2, "offload": "full"}), (3, {"micro_batch_tokens": 16})],
)
def test_greedy_tokens_equal_stock(model, files, tmp_path, num_ranks, layout):
    given = {"model_name_or_path": model, "adapter": files.adapter} | layout
    stock = oracle.load(model, files.adapter, "nf4")
    assert greedy(num_ranks, given, tmp_path) == [stock_greedy(stock, each) for each in PROMPTS]


@pytest.mark.parametrize("family", ["gptj", "gemma2", "gpt2"])
def test_other_families_generate_with_parts_on_cpu(tmp_path, family):
    folder = tiny.write_family(tmp_path / "model", family, **FAMILIES[family])
    TOKENIZER.save_pretrained(folder)
    layers = "model.layers" if family == "gemma2" else "transformer.h"
    places = {"": 0, f"{layers}.1": 1, f"{layers}.2": "cpu", "lm_head": "cpu"}
    quantization = "none" if family == "gpt2" else "int8"
    given = {
        "model_name_or_path": folder,
        "quantization": quantization,
        "device_map": json.dumps(places),
    }
    stock = oracle.load(folder, tiny.write_adapter(tmp_path / "a", folder, b_size=0), quantization)
    assert greedy(2, given, tmp_path) == [stock_greedy(stock, each) for each in PROMPTS]


def test_samples_follow_the_seed_and_not_the_layout(model, tmp_path):
    given = {
        "model_name_or_path": model,
        "temperature": 1.5,
        "top_k": 20,
        "repetition_penalty": 1.2,
    }
    first = greedy(1, given, tmp_path)
    assert first == greedy(2, given | {"batch_size": 2}, tmp_path)
    assert first != greedy(1, given | {"seed": 1}, tmp_path)


@pytest.fixture(scope="module")
def taught(model, tmp_path_factory):
    """Runs that have learned one answer by heart, from an Alpaca row and from a conversation."""
    root, found = tmp_path_factory.mktemp("taught"), {}
    given = {
        "model_name_or_path": model,
        "max_steps": 40,
        "learning_rate": 0.02,
        "quantization": "fp4",
    }
    given |= {"modules_to_save": "lm_head", "save_steps": 39}
    for name, row in (
        ("alpaca", {"instruction": "Hi", "output": "Yo!"}),
        ("chat", chat("Hi", "Yo!")),
    ):
        found[name] = given | {"dataset_name": tiny.write_lines(root / f"{name}.jsonl", [row])}
        found[name]["output_dir"] = root / name
    train_each(1, list(found.values()), gpu=False)
    return SimpleNamespace(**{name: each["output_dir"] for name, each in found.items()})


@pytest.mark.parametrize(("form", "end"), [("alpaca", "</s>"), ("chat", "<end>")])
def test_a_run_is_prompted_as_it_was_trained_and_stops_at_its_end_token(
    taught, tmp_path, form, end
):
    given = {"adapter": getattr(taught, form) / "checkpoint-39", "prompt": "Hi", "temperature": 0}
    expected = TOKENIZER(f"Yo!{end}", add_special_tokens=False)["input_ids"]
    assert printed(2, "generate", given, tmp_path) == [{"text": "Yo!", "token_ids": expected}]


def type_in(text):
    sys.stdin = io.StringIO(text)


def test_a_chat(taught, tmp_path):
    given = {"adapter": taught.chat, "temperature": 0, "max_length": 99, "max_new_tokens": 9}
    typed = partial(type_in, f"Hi\n\nHi\n{'x' * 99}\n")
    text = ended(2, given, tmp_path, typed, command="generate").text
    assert "> Yo!\n> > Yo!\n> That is longer than the 99 tokens" in text


def test_the_installed_command_prints_only_json(taught):
    given = ["--adapter", taught.chat, "--prompt", "Hi", "--temperature", 0, "--json"]
    result = launch(program("stagetune"), "generate", "--num_gpus", 2, *given)
    assert (json.loads(result.out)["text"], result.err) == ("Yo!", "")


# Evaluating


def write_questions(file):
    rows = [
        {
            "input": f"About {n % 2}. {'Why ' * n}?\nAnswer:",
            "output": "ABCD"[n % 4],
            "subject": f"s{n % 2}",
        }
        for n in range(17)
    ]
    return rows, tiny.write_lines(file, rows)


def stock_predictions(stock, rows):
    def loss(text):
        ids = TOKENIZER(text)["input_ids"]
        return oracle.summed_loss(stock.eval(), {"input_ids": ids, "labels": ids}).item()

    return [min("ABCD", key=lambda letter: loss(f"{row['input']} {letter}")) for row in rows]


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_loss_and_mmlu_equal_stock(model, files, tmp_path, num_ranks):
    rows, file = write_questions(tmp_path / "mmlu.json")
    given = {"model_name_or_path": model, "adapter": files.adapter, "batch_size": 8}
    (found,) = printed(
        num_ranks, "evaluate", given | {"mmlu": file, "dataset_name": files.rows}, tmp_path
    )
    stock = oracle.load(model, files.adapter, "nf4")
    data = list(map(json.loads, files.rows.read_text().splitlines()))
    assert found["loss"] == pytest.approx(oracle.mean_loss(stock, data), 1e-5)
    assert found["predictions"] == stock_predictions(stock, rows)
    right = [row["output"] == given for row, given in zip(rows, found["predictions"], strict=True)]
    assert found["accuracy"] == sum(right) / 17
    assert found["subjects"] == {"s0": sum(right[::2]) / 9, "s1": sum(right[1::2]) / 8}


@pytest.mark.parametrize("option", ["dataset_name", "validation_file"])
def test_a_folders_held_out_files_are_scored(model, files, tmp_path, option):
    rows = list(map(json.loads, files.rows.read_text().splitlines()))
    (folder := tmp_path / "data").mkdir()
    tiny.write_lines(folder / "train.jsonl", rows[3:])
    tiny.write_lines(folder / "test.jsonl", rows[:3])
    given = {"model_name_or_path": model, "adapter": files.adapter, option: folder}
    (found,) = printed(1, "evaluate", given, tmp_path)
    stock = oracle.load(model, files.adapter, "nf4")
    assert found["loss"] == pytest.approx(oracle.mean_loss(stock, rows[:3]), 1e-5)


def test_pairs_are_scored_by_their_chosen_answers(model, tmp_path):
    pairs = tiny.write_pairs(tmp_path / "pairs.jsonl")
    (found,) = printed(
        1, "evaluate", {"model_name_or_path": model, "dataset_name": pairs}, tmp_path
    )
    rows = [
        {
            "input_ids": r["prompt_ids"] + r["chosen_ids"],
            "labels": [-100] * len(r["prompt_ids"]) + r["chosen_ids"],
        }
        for r in map(json.loads, pairs.read_text().splitlines())
    ]
    stock = oracle.load(model, tiny.write_adapter(tmp_path / "a", model, b_size=0), "nf4")
    assert found["loss"] == pytest.approx(oracle.mean_loss(stock, rows), 1e-5)


def test_mmlu_during_training(model, options, tmp_path):
    rows, file = write_questions(tmp_path / "mmlu.json")
    given = options | {"model_name_or_path": model, "output_dir": tmp_path, "mmlu": file}
    train_each(4, [given | {"partition": "3,2"}], gpu=False)
    predictions = stock_predictions(oracle.load(model, tmp_path, "nf4"), rows)
    right = sum(row["output"] == each for row, each in zip(rows, predictions, strict=True))
    assert metrics(tmp_path)[-1] == {"step": 2, "mmlu_accuracy": right / 17}


def test_a_letter_is_scored_with_the_space_that_a_byte_level_tokenizer_joins_to_it(tmp_path):
    pieces = ["Answer", ":", "A", "B", "C", "D", "ĠA", "ĠB", "ĠC", "ĠD"]
    core = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, ":"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    file = tiny.write_lines(tmp_path / "q.json", [{"input": "Answer:", "output": "b"}])
    examples = read_questions(
        Options(mmlu=str(file)), PreTrainedTokenizerFast(tokenizer_object=core), 10
    ).examples
    assert [examples[i].tolist() for i in range(4)] == [
        [[0, 1, n], [-100, -100, n]] for n in range(6, 10)
    ]


def test_the_hubs_mmlu_gets_its_shots_from_the_same_subject(monkeypatch):
    def rows(name, config, split):
        common = {"choices": list("wxyz"), "answer": 2}
        return [common | {"question": f"{split} {s}", "subject": s} for s in ("old_art", "law")]

    monkeypatch.setattr(datasets, "load_dataset", rows)
    questions = read_questions(Options(mmlu="cais/mmlu", num_fewshot=5), TOKENIZER, 211)
    choices = "\nA. w\nB. x\nC. y\nD. z\nAnswer:"
    assert TOKENIZER.decode(questions.examples[1][0]) == (
        "<s>The following are multiple choice questions (with answers) about old art.\n\n"
        f"dev old_art{choices} C\n\ntest old_art{choices} B"
    )
    assert questions.answers == ["C", "C"]


# Merging

IDS = torch.arange(5, 45)[None]


def assert_same_logits(found, expected, tolerance=1e-5):
    ours, theirs = (each.eval()(input_ids=IDS).logits.float() for each in (found, expected))
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def merged(adapter, **options):
    merge(MergeOptions(str(adapter), **options))
    model, info = AutoModelForCausalLM.from_pretrained(
        options.get("output") or adapter / "merged",
        output_loading_info=True,
        attn_implementation="eager",
    )
    assert not any(info.values())
    return model


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (
            "untied",
            {
                "use_rslora": True,
                "target_modules": ["q_proj"],
                "alpha_pattern": {"3.self_attn.q_proj": 1},
            },
        ),
        ("untied", {"use_dora": True, "modules_to_save": ["norm"]}),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"trainable_token_indices": [7, 9]}),
        ("gpt2", {}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
        ("multimodal", {"target_modules": ".*language_model.*_proj"}),
    ],
)
def test_merged_logits_equal_base_plus_adapter(files, tmp_path, monkeypatch, base, settings):
    monkeypatch.setattr(merging, "SHARD_BYTES", 10**5)
    folder = getattr(files, base, None) or tiny.write_family(
        tmp_path / "m", "mixtral" if base == "mixtral" else "gpt2"
    )
    if base == "multimodal":
        text = tiny.write_family(tmp_path / "t", "gemma3_text", **FAMILIES["gemma3_text"])
        folder = write_multimodal(tmp_path / "mm", text)
    adapter = tiny.write_adapter(tmp_path / "a", folder, moved=0.1, **settings)
    found = merged(adapter, dtype="float32", quantization="nf4")
    assert_same_logits(found, oracle.load(folder, adapter, "nf4"))
    assert len(list((adapter / "merged").glob("*.safetensors"))) > 1
    original = merged(adapter, dtype="float32", output=str(tmp_path / "o"))
    assert_same_logits(original, oracle.load(folder, adapter, "none"))


def test_a_run_merges_into_what_it_saw_and_keeps_its_tokenizer(taught, model, tmp_path):
    found = merged(taught.chat, output=str(tmp_path / "new"))
    assert found.dtype == torch.bfloat16
    assert job_of(tmp_path / "new").quantization == "none"
    assert job_of(tmp_path / "new", quantization="nf4").quantization == "nf4"
    assert_same_logits(found, oracle.load(model, taught.chat, "fp4"), 2e-2)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (tmp_path / "new" / name).read_bytes() == (model / name).read_bytes()
    original = merged(
        taught.chat, output=str(tmp_path / "old"), merge_into="original", dtype="float32"
    )
    assert_same_logits(original, oracle.load(model, taught.chat, "none"))
    assert job_of(tmp_path / "old").quantization == "nf4"
    with pytest.raises(UserError, match="is there already"):
        merge(MergeOptions(str(taught.chat), output=str(tmp_path / "new")))


def test_a_copied_checkpoint_merges_into_the_weights_as_its_type_rounded_them(options, tmp_path):
    given = options | {"dtype": "bfloat16", "quantization": "fp4", "max_steps": 1}
    ended(1, given | {"output_dir": tmp_path / "run"}, tmp_path)
    copy = shutil.copytree(tmp_path / "run" / "checkpoint-1", tmp_path / "best")
    name = "model.layers.0.mlp.up_proj"
    stock = oracle.load(options["model_name_or_path"], copy, "fp4", torch.bfloat16)
    layer = stock.base_model.model.get_submodule(name)
    seen = oracle.bnb.dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
    expected = seen + layer.get_delta_weight("default").float()
    found = merged(copy, dtype="float32").get_submodule(name).weight
    assert (found - expected).norm() < 4e-3 * expected.norm()  # stock expands to bfloat16


def test_a_gptq_base_becomes_a_plain_model(files, tmp_path):
    like = tiny.write_model(
        tmp_path / "m", True, num_hidden_layers=1, intermediate_size=64, num_key_value_heads=4
    )
    adapter, base = tiny.write_adapter(tmp_path / "a", like, b_size=0), FIXTURES / "gptq-3bit"
    found = merged(adapter, base=str(base), dtype="float32")
    assert not hasattr(found.config, "quantization_config")
    assert all(found.get_parameter(name).equal(w) for name, w in unpacked_by_us(base).items())


def test_a_merge_that_fails_leaves_nothing(files, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(merging, "save_arrays", full)
    with pytest.raises(UserError, match="No space left"):
        merge(MergeOptions(str(files.adapter), output=str(tmp_path / "out")))
    assert not list(tmp_path.iterdir())


def test_an_export_is_plain_lora_with_the_same_logits(files, tmp_path):
    settings = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}}
    export(
        MergeOptions(str(adapter := tiny.write_adapter(tmp_path / "a", files.untied, **settings)))
    )
    config = json.loads((adapter / "exported" / "adapter_config.json").read_text())
    assert [config[key] for key in ("r", "lora_alpha", *settings)] == [4, 4, False, {}, {}]
    assert_same_logits(
        *(oracle.load(files.untied, a, "none") for a in (adapter / "exported", adapter))
    )
    with pytest.raises(UserError, match="has DoRA's magnitudes"):
        export(MergeOptions(str(tiny.write_adapter(tmp_path / "d", files.untied, use_dora=True))))

"""New adapters of each kind start as the base, and mean the same in stock peft."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.ranks import metrics, train_each
from engine.errors import UserError
from engine.model.trained import is_untrained

from . import oracle, tiny
from .running import ended
from .test_data import TOKENIZER, chat
from .test_families import job_of
from .test_using import assert_same_logits, merged, printed

KINDS = {
    "patterns": {
        "use_rslora": True,
        "rank_pattern": "k_proj=2",
        "alpha_pattern": "1.mlp.up_proj=3",
    },
    "some-layers": {"layers_to_transform": "[1,3]", "lora_target_modules": "[q_proj,v_proj]"},
    "dora": {"use_dora": True},
    "whole": {"modules_to_save": "lm_head,embed_tokens,input_layernorm"},
    "tokens": {"trainable_token_indices": "5,9,100"},
    "tokens-tied": {"trainable_token_indices": "5,9,100"},
}


@pytest.fixture
def fresh(options):
    return {name: value for name, value in options.items() if name != "init_adapter"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_adapter_of_each_kind(fresh, files, tmp_path, kind):
    given = fresh | KINDS[kind] | {"output_dir": tmp_path, "partition": "3,2", "val_set_size": 3}
    given |= {"model_name_or_path": files.tied if "tied" in kind else files.untied, "batch_size": 9}
    train_each(2, [given], gpu=False)
    oracle.assert_validation_matches(given, 1e-5)
    rows = [json.loads(line) for line in files.rows.read_text().splitlines()]
    kept = [row for index, row in enumerate(rows) if index not in oracle.held_out(len(rows), 3)]
    with (stock := oracle.load(given["model_name_or_path"], tmp_path, "nf4")).disable_adapter():
        assert metrics(tmp_path)[0]["loss"] == pytest.approx(oracle.mean_loss(stock, kept), 1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank_pattern": ["x_proj=4"]}, "rank_pattern: x_proj matches no adapted layer"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern must be entries such as q_proj=8"),
        ({"layers_to_transform": ["5"]}, "5 is past the model's last layer"),
        ({"modules_to_save": ["mlp"]}, "model.layers.0.mlp is not the model's embedding"),
        ({"modules_to_save": ["head2"]}, "head2 is not the model's embedding"),
        ({"trainable_token_indices": ["211"]}, "211 is past the 211 tokens"),
        ({"trainable_token_indices": ["<s>"]}, "must be whole numbers"),
    ],
)
def test_a_setting_that_names_nothing_is_refused(files, changes, message):
    with pytest.raises(UserError, match=message):
        job_of(files.untied, **changes)


def test_an_end_token_that_the_model_never_learned_is_learned(fresh, files, tmp_path):
    """Its row of the head is that of an unused neighbour, so no adapter could tell them apart."""
    base, end = AutoModelForCausalLM.from_pretrained(files.untied), TOKENIZER.vocab["<end>"]
    base.lm_head.weight.data[end] = base.lm_head.weight.data[0]
    base.save_pretrained(model := tmp_path / "model")
    TOKENIZER.save_pretrained(model)
    given = fresh | {"model_name_or_path": model, "output_dir": tmp_path / "run", "optim": "adamw"}
    given |= {"dataset_name": tiny.write_lines(tmp_path / "d.jsonl", [chat("a", "b")])}
    given |= {"trainable_token_indices": 5}
    text = ended(1, given | {"learning_rate": 0.02, "max_steps": 25}, tmp_path).text
    assert f"never learned the token {end}, with which the answers end, so its rows" in text
    ids = TOKENIZER("<s>[user]\na<end>\n[assistant]\nb", add_special_tokens=False)["input_ids"]
    logits = oracle.load(model, tmp_path / "run", "nf4")(input_ids=torch.tensor([ids])).logits
    assert logits[0, -1].softmax(0)[end] > 0.8


@pytest.mark.parametrize(("cosine", "is_unused"), [(0.9976, True), (0.9906, False)])
def test_a_row_that_chat_tuning_moved_a_little_counts_as_learned(cosine, is_unused):
    """As measured on GPT-2's unused tokens, and on SmolLM2-135M-Instruct's end of turn."""
    table = torch.eye(40)
    table[2] = cosine * table[8] + (1 - cosine**2) ** 0.5 * table[2]
    assert is_untrained(table, 2) == is_unused


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_grow_the_model_are_learned_and_go_with_the_adapter(fresh, tmp_path, tied):
    model, run = tiny.write_model(tmp_path / "m", tied, vocab_size=len(TOKENIZER)), tmp_path / "run"
    TOKENIZER.save_pretrained(model)
    (config := tmp_path / "c.yaml").write_text('added_tokens: ["[X]", "<y z>"]')
    given = fresh | {"model_name_or_path": model, "output_dir": run, "optim": "adamw"}
    given |= {"dataset_name": tiny.write_lines(tmp_path / "d.jsonl", [chat("<y z>", "[X]")])}
    given |= {"quantization": "none", "partition": "3,2", "learning_rate": 0.005, "max_steps": 60}
    ended(2, given | {"config": config}, tmp_path)

    stock, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(run, dtype=torch.float32),
        AutoTokenizer.from_pretrained(run),
    )
    ids = tokenizer("<s>[user]\n<y z><end>\n[assistant]\n", add_special_tokens=False)["input_ids"]
    assert len(TOKENIZER) + 1 in ids
    assert stock(input_ids=torch.tensor([ids])).logits[0, -1].argmax() == len(TOKENIZER)
    assert_same_logits(merged(run, dtype="float32"), stock)
    assert len(AutoTokenizer.from_pretrained(run / "merged")) == len(TOKENIZER) + 2
    alone = shutil.copytree(run / "checkpoint-60", tmp_path / "alone")
    asked = {"adapter": alone, "prompt": "<y z>", "temperature": 0}
    assert printed(2, "generate", asked, tmp_path)[0]["text"] == "[X]"
    assert len(job_of(model, init_adapter=str(run)).source.tokenizer) == len(TOKENIZER) + 2
    with pytest.raises(UserError, match="the adapter was trained without new"):
        job_of(model, init_adapter=str(run), added_tokens=["new"])
    (alone / "state.json").unlink()
    with pytest.raises(UserError, match="has tokens that the model's tokenizer lacks"):
        job_of(model, init_adapter=str(alone))


def test_added_tokens_that_could_not_be_told_apart_or_read_are_refused(files, tmp_path):
    """The table has room for more tokens than the tokenizer has."""
    TOKENIZER.save_pretrained(model := shutil.copytree(files.tied, tmp_path / "m"))
    for table in ("embed_tokens", "lm_head"):
        with pytest.raises(UserError, match=r"names both model\.embed_tokens and lm_head"):
            job_of(model, added_tokens=["<a>"], modules_to_save=[table])
    bare = tiny.write_adapter(tmp_path / "a", model, trainable_token_indices=[len(TOKENIZER)])
    with pytest.raises(UserError, match="has tokens that the model's tokenizer lacks"):
        job_of(model, init_adapter=str(bare))
    assert job_of(model, init_adapter=str(bare), added_tokens=["<a>"]).source.added_names == ["<a>"]

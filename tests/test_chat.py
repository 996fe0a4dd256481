"""Conversations under templates in the styles of the common families."""

import json

import pytest

from .test_data import TOKENIZER, chat, encode, encoded, make_tokenizer, prepared, refused, texts

PROMPT = "{% if add_generation_prompt %}"
STYLES = {
    "llama-3": (
        "{{ bos_token }}{% for t in messages %}<h>{{ t.role }}</h>\n\n{{ t.content | trim }}<end>"
        "{% endfor %}" + PROMPT + "<h>assistant</h>\n\n{% endif %}",
        "<s><h>user</h>\n\na<end><h>assistant</h>\n\n{b<end>}"
        "<h>user</h>\n\nc<end><h>assistant</h>\n\n{d<end>}",
    ),
    "chatml": (
        "{% for t in messages %}<i>{{ t.role }}\n{{ t.content }}<end>\n{% endfor %}"
        + PROMPT + "<i>assistant\n{% endif %}",
        "<i>user\na<end>\n<i>assistant\n{b<end>}\n<i>user\nc<end>\n<i>assistant\n{d<end>}\n",
    ),
    "mistral": (
        "{{ bos_token }}{% for t in messages %}{% if t.role == 'user' %}[I] {{ t.content }} [/I]"
        "{% else %}{{ ' ' + t.content + eos_token }}{% endif %}{% endfor %}",
        "<s>[I] a [/I]{ b</s>}[I] c [/I]{ d</s>}",
    ),
    "gemma": (
        "{{ bos_token }}{% for t in messages %}<t>"
        "{{ 'model' if t.role == 'assistant' else t.role }}"
        "{{ '\\n' + t.content }}<end>\n{% endfor %}" + PROMPT + "<t>model\n{% endif %}",
        "<s><t>user\na<end>\n<t>model\n{b<end>}\n<t>user\nc<end>\n<t>model\n{d<end>}\n",
    ),
}  # fmt: skip
FORGETS_THOUGHTS = (
    "{% for t in messages %}[{{ t.role }}]"
    "{{ t.content if loop.last else t.content.split('</think>')[-1] }}<end>{% endfor %}"
    + PROMPT + "[assistant]{% endif %}"
)  # fmt: skip
KNOWS_TOOLS = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for t in messages %}[{{ t.role }}]{{ t.content }}{% for c in t.tool_calls %}"
    "{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}<end>{% endfor %}"
    + PROMPT + "[assistant]{% endif %}"
)  # fmt: skip
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "a"},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
        {"from": "observation", "value": "7"},
        {"from": "gpt", "value": "b"},
    ],
    "tools": '[{"name": "f"}]',
}


@pytest.mark.parametrize("style", STYLES)
def test_only_the_assistants_turns_and_their_end_tokens_are_supervised(style):
    template, expected = STYLES[style]
    assert encoded(chat("a", "b", "c", "d"), make_tokenizer(template=template)) == expected


def test_ids_equal_the_whole_rendering_when_earlier_turns_lose_their_thoughts():
    row = chat("a", "<think>1</think>b", "c", "<think>2</think>d")
    assert encoded(row, make_tokenizer(template=FORGETS_THOUGHTS)) == (
        "[user]a<end>[assistant]{b<end>}[user]c<end>[assistant]{<think>2</think>d<end>}"
    )


def test_arguments_as_json_text_are_not_escaped_twice():
    def ids(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        row = chat("a")
        row["messages"].append({"role": "assistant", "tool_calls": [call]})
        return encode(row, make_tokenizer(template=KNOWS_TOOLS), False).input_ids.tolist()

    assert ids('{"x": "y"}') == ids({"x": "y"})
    assert TOKENIZER.decode(ids('{"x": "y"}')).endswith('[assistant]f {"x": "y"}<end>')


def test_sharegpt_tool_calls_reach_a_template_that_knows_them():
    assert encoded(SHAREGPT, make_tokenizer(template=KNOWS_TOOLS)) == (
        '(f)[user]a<end>[assistant]{f {"x": 1}<end>}[tool]7<end>[assistant]{b<end>}'
    )


def test_tools_are_written_out_for_a_template_that_would_drop_them():
    assert encoded(SHAREGPT, make_tokenizer(template=STYLES["mistral"][0])) == (
        '<s>[I] Tools:\n{"name": "f"}\n\na [/I]{ {"name": "f", "arguments": {"x": 1}}</s>}'
        "[I] 7 [/I]{ b</s>}"
    )


def test_a_system_column_and_messages_in_a_cell():
    row = {"system": "s", "messages": json.dumps(chat("a", "b")["messages"])}
    assert encoded(row) == "<s>[system]\ns<end>\n[user]\na<end>\n[assistant]\n{b<end>}\n"


def test_prompt_and_completion():
    assert encoded({"prompt": "a:", "completion": " b"}) == "<s>a:{ b</s>}"
    *prompt, completion = chat("a", "b", "c", "d")["messages"]
    assert encoded({"prompt": prompt, "completion": [completion]}) == (
        "<s>[user]\na<end>\n[assistant]\nb<end>\n[user]\nc<end>\n[assistant]\n{d<end>}\n"
    )


def test_a_long_conversation_is_cut_after_its_last_whole_answer():
    dataset = prepared([chat("a", "b", "c", "0123456789")], max_length=50)
    assert texts(dataset.train) == ["<s>[user]\na<end>\n[assistant]\n{b<end>}"]
    assert dataset.num_cut_rows == 1


def test_a_conversation_past_the_limit_is_refused():
    with refused("row 1: a conversation may have 1000 messages, not 1001"):
        prepared([chat(*"a" * 1001)])

"""The demo: a small model learns to turn a shopping request into a line of a packing list."""

import random
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ..config import Options
from ..data.readers import Placed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_ROWS = 176

_GOODS = ("lamps", "kettles", "ladders", "pillows", "spades", "candles", "mirrors", "baskets")
_TOWNS = ("Oslo", "Lima", "Perth", "Cork", "Quito", "Turin", "Osaka", "Accra", "Leeds", "Graz")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
_REQUESTS = (
    "Please send {number} {goods} to {town} by {day}.",
    "Our {town} shop needs {number} more {goods} on {day}.",
    "Can you get {number} {goods} to {town}? {day} would be fine.",
)


def options(given: dict[str, Any]) -> Options:
    """The demo's settings, under those that the user gave. Each run gets a new folder."""
    folders = (Path("runs", f"demo-{number}") for number in count(1))
    settings: dict[str, Any] = {
        "output_dir": str(next(folder for folder in folders if not folder.exists())),
        "learning_rate": 5e-4,
        "num_train_epochs": 1,
        "val_set_size": 0 if given.get("validation_file") else 16,
    }
    if not given.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        settings["batch_size"] = 8
    if "device_map" not in given:
        settings["partition"] = "minmax"  # asks for a pipeline, though so small a model needs none
    chosen = {name: value for name, value in given.items() if value is not None}
    settings |= chosen | {"model_name_or_path": MODEL}
    return Options(**settings)


def rows() -> Iterator[Placed]:
    draw = random.Random(0)
    for index in range(NUM_ROWS):
        number = draw.randint(2, 99)
        goods, town, day = (draw.choice(words) for words in (_GOODS, _TOWNS, _DAYS))
        request = draw.choice(_REQUESTS).format(number=number, goods=goods, town=town, day=day)
        messages = [
            {"role": "user", "content": request},
            {
                "role": "assistant",
                "content": f"item: {goods} | count: {number} | to: {town} | due: {day}",
            },
        ]
        yield f"demo row {index + 1}", {"messages": messages}


def usage(options: Options) -> str:
    return f"""
To try it, in Python:

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, BitsAndBytesConfig

folder = {options.output_dir!r}
nf4 = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)
model = AutoPeftModelForCausalLM.from_pretrained(folder, quantization_config=nf4)
tokenizer = AutoTokenizer.from_pretrained(folder)
chat = [{{"role": "user", "content": "Please send 12 chairs to Porto by Friday."}}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt.to(model.device), max_new_tokens=30)[0]))"""

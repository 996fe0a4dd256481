"""`preview`: the examples that training would see. No weight is read."""

import json
from dataclasses import replace

import torch

from ..config import PreviewOptions
from ..data.dataset import prepare, stored_rows
from ..errors import UserError
from ..model.architecture import Architecture
from ..reporting.preview import show_example, show_summary
from ..reporting.progress import open_console, working
from .inputs import open_model


def run(options: PreviewOptions) -> None:
    if not options.model_name_or_path or not options.datasets():
        raise UserError("preview needs both model_name_or_path and dataset_name.")
    console = open_console(quiet=options.json)
    source = open_model(options).source
    vocabulary = source.config.get_text_config().vocab_size
    max_length = Architecture(source.config, options.max_length, torch.float32).max_length
    whole = replace(options, max_length=max_length, val_set_size=0, validation_file=None)
    with working(console, "Tokenising") as advance:
        dataset = prepare(stored_rows(options), source.tokenizer, vocabulary, whole, advance)
    examples = dataset.train
    if options.json:
        keys = ("input_ids", "labels", "rejected_input_ids", "rejected_labels")
        for index in range(len(examples)):
            values = (line for each in examples.sequences(index) for line in each.tolist())
            print(json.dumps(dict(zip(keys, values, strict=False))))
        return
    for index in range(min(options.num_examples, len(examples))):
        sides = (", chosen", ", rejected") if examples.are_pairs else ("",)
        for side, (ids, labels) in zip(sides, examples.sequences(index), strict=True):
            title = f"Example {index + 1}{side}"
            show_example(console, title, ids.tolist(), labels.tolist(), source.tokenizer)
    show_summary(
        console,
        examples.lengths,
        examples.supervised,
        dataset.num_cut_rows,
        dataset.num_dropped_rows,
    )

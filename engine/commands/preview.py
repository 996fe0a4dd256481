"""`preview`: the examples that training would see. No weight is read."""

import json
from dataclasses import replace

from ..config import PreviewOptions
from ..data.dataset import prepare
from ..data.files import StoredRows
from ..errors import UserError
from ..model.source import Source
from ..reporting.preview import show_example, show_summary
from ..reporting.progress import open_console, working


def run(options: PreviewOptions) -> None:
    if not options.model_name_or_path or not options.dataset_name:
        raise UserError("preview needs both model_name_or_path and dataset_name.")
    console = open_console(quiet=options.json)
    source = Source(options.model_name_or_path, options.model_revision, options.trust_remote_code)
    vocabulary = source.config.get_text_config().vocab_size
    whole = replace(options, val_set_size=0, validation_file=None)
    with working(console, "Tokenising") as advance:
        dataset = prepare(StoredRows(options), source.tokenizer, vocabulary, whole, advance)
    examples = dataset.train
    if options.json:
        for index in range(len(examples)):
            input_ids, labels = examples[index].tolist()
            print(json.dumps({"input_ids": input_ids, "labels": labels}))
        return
    for index in range(min(options.num_examples, len(examples))):
        input_ids, labels = examples[index].tolist()
        show_example(console, index + 1, input_ids, labels, source.tokenizer)
    show_summary(
        console,
        examples.lengths,
        examples.supervised,
        dataset.num_cut_rows,
        dataset.num_dropped_rows,
    )

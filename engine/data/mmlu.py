"""MMLU: each question's four continuations as examples, and the accuracy from their losses."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..config import Options
from ..errors import UserError, first_line
from .examples import Examples, at
from .fields import BadRow, fields_of, text_of
from .files import StoredRows
from .forms import IGNORED
from .prefixes import common_length
from .readers import Placed

LETTERS = "ABCD"


@dataclass(frozen=True)
class Questions:
    examples: Examples
    """Four to a question. They share all but their last tokens."""
    subjects: list[str]
    answers: list[str]

    def result(self, losses: np.ndarray) -> dict[str, Any]:
        predictions = [LETTERS[index] for index in losses.reshape(-1, 4).argmin(axis=1)]
        marks = defaultdict(list)
        for subject, answer, given in zip(self.subjects, self.answers, predictions, strict=True):
            marks[subject].append(answer == given)
        return {
            "accuracy": sum(map(sum, marks.values())) / len(predictions),
            "subjects": {name: sum(each) / len(each) for name, each in sorted(marks.items())},
            "predictions": predictions,
        }


def read_questions(options: Options, tokenizer: Any | None, vocabulary: int) -> Questions:
    """A question longer than `max_length` loses its start."""
    if tokenizer is None:
        raise UserError("mmlu: the model has no tokenizer.")
    sequences, subjects, answers = [], [], []
    for place, row in _rows(str(options.mmlu), options):
        with at(place):
            fields = fields_of(row) if isinstance(row, dict) else {}
            prompt, answer = text_of(fields, "input"), text_of(fields, "output").strip().upper()
            if answer not in tuple(LETTERS) or not prompt.strip():
                raise BadRow(f"input must hold a question, and output one of {', '.join(LETTERS)}")
            # Whole continuations, since a tokenizer may join the letter to the space before it.
            texts = [prompt + " " * (not prompt[-1].isspace()) + letter for letter in LETTERS]
            each = list(map(np.array, tokenizer(texts, verbose=False)["input_ids"]))
            each = [ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids for ids in each]
            if max(map(max, each)) >= vocabulary:
                raise BadRow(f"a token is outside the model's vocabulary of {vocabulary}")
        common = min(common_length(each[0], ids) for ids in each[1:])
        first = max(0, max(map(len, each)) - options.max_length)
        for ids in each:
            labels = np.where(np.arange(len(ids)) < common, IGNORED, ids)
            sequences.append(np.array([ids, labels], np.int32)[:, first:])
        subjects.append(text_of(fields, "subject") if "subject" in fields else "all")
        answers.append(answer)
    if not answers:
        raise UserError(f"mmlu: {options.mmlu} holds no questions.")
    return Questions(Examples.of(sequences), subjects, answers)


def _rows(name: str, options: Options) -> Iterator[Placed]:
    if os.path.exists(os.path.expanduser(name)) or "." in name:
        if options.num_fewshot:
            raise UserError("num_fewshot is for the Hub's MMLU. A file's inputs hold their own.")
        yield from StoredRows(options, "mmlu", name, True)
        return
    import datasets  # slow to import

    try:
        shots, test = (datasets.load_dataset(name, "all", split=each) for each in ("dev", "test"))
    except Exception as error:  # of many unrelated types
        raise UserError(f"mmlu: the Hub did not give {name}: {first_line(error)}") from None
    solved = defaultdict(list)
    for row in shots:
        solved[row["subject"]].append(f"{_question(row)} {LETTERS[row['answer']]}\n\n")
    for number, row in enumerate(test, 1):
        subject = row["subject"]
        text = "The following are multiple choice questions (with answers) about "
        text += f"{subject.replace('_', ' ')}.\n\n"
        text += "".join(solved[subject][: options.num_fewshot or 0])
        fields = {"input": text + _question(row), "output": LETTERS[row["answer"]]}
        yield f"{name}, row {number}", fields | {"subject": subject}


def _question(row: dict[str, Any]) -> str:
    choices = (f"{letter}. {text}\n" for letter, text in zip(LETTERS, row["choices"], strict=True))
    return f"{row['question'].strip()}\n{''.join(choices)}Answer:"

"""The stages are ordinary pipeline layers, and each rank reads only its own."""

import json

import pytest
import torch

from benchmarks import ranks
from engine.commands.job import Job, packed
from engine.config import Options
from engine.model.source import Source
from engine.model.stages import run_layers
from engine.runtime.pipeline import layer_specs

from . import oracle


@pytest.fixture(scope="module")
def stock(options, tmp_path_factory):
    folder, given = tmp_path_factory.mktemp("stock"), options | {"max_steps": 1, "max_grad_norm": 0}
    command = ["-m", "tests.stock_pipeline", json.dumps(given, default=str), str(folder)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        ranks.run(2, command, gpu=False)
    return given, [torch.load(folder / f"{stage}.pt") for stage in range(2)]


def test_the_layers_train_under_a_stock_deepspeed_engine(stock):
    given, ((first, _), (second, _)) = stock
    errors = oracle.update_errors(given, first | second, oracle.train_like(given)[1])
    assert max(errors.values()) < 1e-3


def test_an_example_does_not_see_the_one_that_is_packed_before_it(files):
    job, cpu = (
        Job(Options(model_name_or_path=str(files.untied)), 1, "float32", None),
        torch.device("cpu"),
    )
    layers = [spec.build() for spec in layer_specs(job.loader(cpu, job.weights))]
    before, after = (
        run_layers(layers, *packed([(first, first), ([7, 8, 9], [7, 8, 9])], cpu)).tolist()
        for first in ([1, 2, 3, 4], [4, 3, 2, 1])
    )
    assert before[0] != after[0]
    assert before[1] == pytest.approx(after[1], rel=1e-9)


def test_each_tensor_is_read_once_by_the_rank_that_holds_it(stock):
    given, ((_, first), (_, second)) = stock
    assert sorted(first + second) == sorted(Source(str(given["model_name_or_path"])).shards)
    assert {name.split(".")[2] for name in first} == {"weight", "0", "1", "2"}

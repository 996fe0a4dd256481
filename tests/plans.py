"""Models and cards for the planner's tests, with no torch."""

from engine.planning import catalogue
from engine.planning.offload import Allowance, Level
from engine.planning.problem import Problem
from engine.planning.rows import Rows
from engine.planning.workload import ModelShape, Workload

GIB = 2**30


def llama(num_layers=32, hidden=4096, mlp=14336, vocabulary=128256, **changes):
    weights = hidden * (2 * hidden + 2 * 1024 + 3 * mlp)
    settings = {
        "query_width": hidden,
        "key_width": 1024,
        "tied": False,
        "quantization": "nf4",
        "dtype": "bfloat16",
        "matmul": "exact",
        "adapter_ranks": 7 * 16,
        "layer_weights": weights,
        "layer_bytes": int(weights * 0.516),
        "adapter_weights": 16 * (9 * hidden + 2 * 1024 + 3 * mlp),
        "dropout": False,
        "optimizer_bytes": 8,
    }
    return ModelShape(num_layers, hidden, mlp, vocabulary=vocabulary, **settings | changes)


def job(model, gpus, batch_size=16, length=2048, gib=None):
    workload = Workload.of_full_rows(model, batch_size, length)
    profile = catalogue.estimate(catalogue.card_names(gpus), workload)
    return workload, profile.with_memory([int(g * GIB) for g in gib]) if gib else profile


def problem(workload, profile, schedule, recompute="auto", most=Level.NONE):
    rows = Rows(workload, profile, max(workload.lengths), 1, False)
    return Problem(workload, profile, schedule, rows, recompute, Allowance(most))

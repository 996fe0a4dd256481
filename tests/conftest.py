from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from hypothesis import settings

import engine.model  # noqa: F401  (imports bitsandbytes safely, before any test imports peft)
from benchmarks import forks

from . import tiny

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
settings.load_profile("seeded")
forks.PRELOADED.append("tests.brief")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps measurements out of the user's cache, and leaves the Hub's where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    untied = tiny.write_model(folder / "untied")
    return SimpleNamespace(
        untied=untied,
        tied=tiny.write_model(folder / "tied", tied=True),
        adapter=tiny.write_adapter(folder / "adapter", untied),
        rows=tiny.write_rows(folder / "rows.jsonl"),
    )


@pytest.fixture(scope="session")
def options(files):
    """Two steps of SGD in float32, with clipping that is active, on examples of unequal length."""
    return {
        "model_name_or_path": files.untied,
        "init_adapter": files.adapter,
        "dataset_name": files.rows,
        "quantization": "nf4",
        "dtype": "float32",
        "shuffle": False,
        "batch_size": 8,
        "micro_batch_tokens": 64,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 2.0,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "max_grad_norm": 0.1,
    }

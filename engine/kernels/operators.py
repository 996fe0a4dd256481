"""Makes a function an operator that the compiler calls, and does not look into."""

from collections.abc import Callable
from typing import Any

import torch


def opaque(schema: str, shapes: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`shapes` takes the same arguments, and returns tensors like the results.

    A call through `torch.library.custom_op` would cost several times as much.
    """

    def register(function: Callable[..., Any]) -> Any:
        name = f"stagetune::{function.__name__}"
        torch.library.define(name, schema)
        torch.library.impl(name, ("cpu", "cuda"), function)
        torch.library.register_fake(name, shapes)
        return getattr(torch.ops.stagetune, function.__name__).default

    return register

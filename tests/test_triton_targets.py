"""The Triton kernels compile for consumer cards, and fit their shared memory. No GPU is needed."""

from types import SimpleNamespace

import pytest
import torch

from engine.kernels import eight_bit
from engine.kernels.capped_attention import Scoring
from engine.kernels.formats import FORMATS, format_named

triton = pytest.importorskip("triton")

SHARED_BYTES = 99 * 1024
"""What a block may use on sm_86, sm_89 and sm_120."""


@pytest.fixture(params=[86, 89, 120])
def target(request, monkeypatch):
    """Turns each launch into a compilation for that card, and lists the kernels."""
    from triton.backends.compiler import GPUTarget

    compiled, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction,
        "run",
        lambda *args, **settings: compiled.append(run(*args, **settings | {"warmup": True})),
    )
    return SimpleNamespace(has_fp8=request.param >= 89, compiled=compiled)


def test_kernels_fit_at_the_sizes_of_a_70b_model(target):
    from engine.kernels import (
        triton_adapter,
        triton_attention,
        triton_eight_bit,
        triton_expand,
        triton_experts,
        triton_loss,
    )

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    width, rank, scales = 57344, 128, empty(256, dtype=torch.float32)
    parts = FORMATS["nf4"].quantize(torch.ones(64, 64))
    for out in (empty(256, width), empty(width, 256).T):
        triton_expand.expand(parts, 0, out, (empty(rank, width), empty(256, rank)))
    triton_expand.expand(FORMATS["fp4-single"].quantize(torch.ones(64, 64)), 0, empty(64, 64), None)
    grouped = format_named("gptq-3bit-32g").quantize(torch.ones(64, 64))
    triton_expand.expand(grouped, 3, empty(64, 64), None)
    triton_expand.multiply_few(empty(32, width), parts, 0, empty(112, 32, 256, dtype=torch.float32))
    triton_expand.expand([part[None] for part in parts], 0, matrices := empty(2, 256, 256), None)
    x, narrow, bounds = empty(16, 256), empty(16, rank), empty(2, 3, dtype=torch.int32)
    for each in (matrices, matrices.mT, matrices[:, :16]):
        triton_experts.multiply(x, bounds[0], each, (narrow, matrices[:, :, :rank]), x)
    triton_experts.outer(x, narrow, bounds[0], empty(2, 256, rank))
    q, scoring = empty(16, 16, 256), Scoring(0.1, 4096, 50.0)
    triton_attention.backward(
        q, q, q, q, *triton_attention.forward(q, q, q, bounds, 16, scoring), bounds, 16, 16, scoring
    )
    triton_loss.cross_entropy_(empty(16, 128256), empty(16, dtype=torch.int64), 0.5, 30.0, 1.0)
    sums = empty(width + 256, 64, dtype=torch.float32)
    triton_adapter.add_gradients(empty(256, width), empty(256, 64), empty(width, 64), sums)
    for dtype in list(eight_bit.DTYPES.values())[: 1 + target.has_fp8]:
        rotation = empty(64, 64) if dtype == torch.int8 else None
        weight = empty(256, width, dtype=dtype)
        mean = None if dtype == torch.int8 else scales
        for transpose in (False, True):
            centre = None if mean is None or transpose else (mean, scales)
            triton_expand.expand_to_8_bits(parts, 0, weight, scales, rotation, transpose, centre)
        x, _ = triton_eight_bit.quantize(empty(256, width), dtype, rotation, mean)
        update = empty(256, 3 * rank), empty(256, 3 * rank).T
        triton_eight_bit.matmul(x, scales, weight, scales, update, mean, empty(256, 256))

    assert len(target.compiled) == 15 + 4 * (1 + target.has_fp8)
    for kernel in target.compiled:
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
        if kernel.name == "matmul_kernel":  # on the 8-bit tensor cores, and fed ahead of use
            assert "m16n8k32" in kernel.asm["ptx"]
            assert "cp.async" in kernel.asm["ptx"]

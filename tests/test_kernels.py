"""Each kernel against its twin, and each twin against the library or formula that it stands for."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from engine.config import HEAD_CHUNK_TOKENS
from engine.data.examples import Examples
from engine.data.micro_batches import MicroBatcher
from engine.kernels import eight_bit, experts
from engine.kernels.attention import fused_attention, plain_attention
from engine.kernels.capped_attention import Scoring
from engine.kernels.dropout import dropout
from engine.kernels.formats import FORMATS, bnb, format_named
from engine.kernels.head import Projection, head_losses
from engine.kernels.host import mapped
from engine.kernels.matmul import Precision, lora_matmul
from engine.kernels.stacks import Stack
from engine.runtime.executor import to_device

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def distance(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["nf4", "fp4", "nf4-single", "fp4-single", "int8"])
@pytest.mark.parametrize("shape", [(200, 576), (64, 64), (40, 72)])
def test_expansion_equals_bitsandbytes(device, name, shape):
    weight = torch.randn(shape, device=device)
    if name == "int8":
        expected = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight.half())[:2])
    else:
        stored = bnb.quantize_4bit(weight, compress_statistics="-" not in name, quant_type=name[:3])
        expected = bnb.dequantize_4bit(*stored)
    parts = FORMATS[name].quantize(weight)
    found = Stack(name, shape[1], (shape[0],), (0,)).expand(parts, torch.float32)
    assert distance(found, expected) < 1e-6
    assert sum(part.nbytes for part in parts) == FORMATS[name].stored_bytes(*shape, weight.dtype)


@pytest.mark.parametrize(
    ("device", "dtype", "fold"),
    [
        ("cpu", torch.float32, False),
        ("cpu", torch.float32, True),
        pytest.param("cuda", torch.bfloat16, False, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, True, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, True, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_stacked_lora_matmul_equals_the_formula(device, dtype, fold, name):
    def draw(*shape):
        return torch.randn(shape, device=device, dtype=dtype).mul_(0.3).requires_grad_()

    stack = Stack(name, 192, (136, 64, 72), (5, 0, 40))
    parts = [p for n in stack.widths for p in FORMATS[name].quantize(draw(n, 192).detach())]
    x, a_q, a_v, b_q, b_v = leaves = (
        draw(37, 192), draw(5, 192), draw(40, 192), draw(136, 5), draw(72, 40),
    )  # fmt: skip
    b = torch.block_diag(b_q, x.new_zeros(64, 0), b_v)
    weight = stack.expand(parts, torch.float32)
    expected = x.float() @ (weight + b.float() @ torch.cat([a_q, a_v]).float()).T
    found = torch.cat(lora_matmul(x, stack, parts, ([a_q, a_v], b), () if fold else (x, x)), dim=1)

    grad = torch.randn_like(found)
    assert distance(found, expected) < TOLERANCE[dtype]
    expected_grads = torch.autograd.grad(expected, leaves, grad.float(), retain_graph=True)
    for ours, theirs in zip(torch.autograd.grad(found, leaves, grad), expected_grads, strict=True):
        assert distance(ours, theirs) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("name", ["nf4", "int8", "gptq-3bit-32g", "gptq_fractional-4bit-64g"])
def test_a_few_tokens_are_multiplied_without_expanding(name, tokens):
    stack, parts, weight = eight_bit_case(name, (136, 72), 1088, "cuda", torch.bfloat16)
    x = torch.randn(tokens, 1088, device="cuda", dtype=torch.bfloat16)
    assert distance(stack.multiply_few(x, parts), x.float() @ weight.float().T) < 3e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "rank"), [("nf4", 20), ("int8", 0), ("none", 72)])
def test_grouped_matmuls_equal_each_experts_own(monkeypatch, device, name, rank):
    """Two experts are expanded at a time, and one has no tokens."""
    monkeypatch.setattr(experts, "EXPANDED_EXPERTS_BYTES", 4 * 328 * 192)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    stack, draw = (
        Stack(name, 192, (328,), (rank,)),
        partial(torch.randn, device=device, dtype=dtype),
    )
    each = [FORMATS[name].quantize(draw(328, 192)) for _ in range(5)]
    leaves = [draw(n).requires_grad_() for n in ((300, 192), (5, rank, 192), (5, 328, rank))]
    x, a, b = leaves
    chosen = torch.tensor([0, 0, 0, 1, 3, 4], device=device)[torch.randint(6, (300, 2))]
    order, places, bounds = experts.route(chosen, 5)
    adapter, parts = (a, b) if rank else (None, None), map(torch.stack, zip(*each, strict=True))
    spread = experts.Move.apply(x, order, places, False)
    found = experts.ExpertMatmul.apply(spread, *adapter, bounds, stack, *parts)
    found = experts.Move.apply(found, order, places, True)
    weights = (
        torch.stack([stack.expand(own, dtype).float() for own in each]) + b.float() @ a.float()
    )
    expected = (x.float() @ weights.mT)[chosen.T, torch.arange(300)].sum(dim=0)

    grad, leaves = torch.randn_like(found), leaves[: 3 if rank else 1]
    assert distance(found, expected) < TOLERANCE[dtype]
    expected_grads = torch.autograd.grad(expected, leaves, grad.float())
    for ours, theirs in zip(torch.autograd.grad(found, leaves, grad), expected_grads, strict=True):
        assert distance(ours, theirs) < TOLERANCE[dtype]


def eight_bit_case(name, widths, columns, device, dtype):
    weights = [torch.randn(width, columns, device=device, dtype=dtype) / 20 for width in widths]
    stored = [torch.cat(weights)] if name == "none" else weights
    stack = Stack(name, columns, widths, (20,) + (0,) * (len(widths) - 1))
    parts = [part for weight in stored for part in format_named(name).quantize(weight)]
    return stack, parts, stack.expand(parts, dtype)


@pytest.mark.parametrize(("matmul", "error"), [("int8", 0.015), ("fp8", 0.045)])
def test_eight_bits_round_the_frozen_product_and_leave_the_adapter_whole(matmul, error):
    stack, parts, weight = eight_bit_case("nf4", (128, 64), 256, "cpu", torch.float32)
    x, a, b = leaves = [
        torch.randn(s, requires_grad=True) for s in ((37, 256), (20, 256), (192, 20))
    ]
    ways = (Precision(matmul, eight_bit.row_scales(w, matmul)) for w in (weight, weight.T))
    found = torch.cat(lora_matmul(x, stack, parts, ([a], b), (), *ways), dim=1)
    adapted, grad = x @ a.T @ b.T, torch.randn_like(found)
    grad_x, *ours = torch.autograd.grad(found, leaves, grad)
    adapted_x, *theirs = torch.autograd.grad(adapted, leaves, grad)
    assert error / 3 < distance(found - adapted, x @ weight.T) < error
    assert error / 3 < distance(grad_x - adapted_x, grad @ weight) < error
    assert max(map(distance, ours, theirs)) < 1e-5


def test_rotation_keeps_an_outlier_from_swamping_its_row():
    stack, parts, weight = eight_bit_case("nf4", (64,), 1024, "cpu", torch.float32)
    x = torch.randn(16, 1024)
    x[:, 3] = 200  # unturned, the other values would be rounded in steps of 1.6
    scales = eight_bit.row_scales(weight, "int8")
    found = eight_bit.multiply(x, stack, parts, scales, "int8", False, None)
    assert distance(found, x @ weight.T) < 0.02


def test_what_all_tokens_share_is_not_rounded_to_fp8():
    stack, parts, weight = eight_bit_case("nf4", (64,), 1024, "cpu", torch.float32)
    x = torch.randn(16, 1024) + 20 * torch.randn(1024)
    scales = eight_bit.row_scales(weight, "fp8")
    found = eight_bit.multiply(x, stack, parts, scales, "fp8", False, None)
    assert distance(found, x @ weight.T) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("matmul", ["int8", "fp8"])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("name", "widths", "columns", "tokens", "dtype", "tma"),
    [
        ("nf4", (256, 64, 128), 576, 37, torch.bfloat16, True),
        ("int8", (192,), 256, 2200, torch.float16, False),
        ("none", (16384, 4096), 128, 2100, torch.bfloat16, True),
    ],
)
def test_eight_bit_kernels_equal_their_twin(
    monkeypatch, matmul, backward, name, widths, columns, tokens, dtype, tma
):
    from engine.kernels import triton_eight_bit

    if matmul == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the card has no FP8")
    if not tma:
        monkeypatch.setattr(triton_eight_bit, "is_hopper", lambda device: False)
    stack, parts, weight = eight_bit_case(name, widths, columns, "cuda", dtype)
    weight = weight.T if backward else weight
    x, u, side = (
        torch.randn(shape, device="cuda", dtype=dtype)
        for shape in ((tokens, weight.shape[1]), (tokens, 20), (len(weight), 20))
    )
    x += 1
    x[1], x[2, 5] = 0, float("inf")
    arguments = stack, parts, eight_bit.row_scales(weight, matmul), matmul, backward
    found = eight_bit.multiply(x, *arguments, (u / 8, side.T))
    expected = eight_bit.plain_multiply(x, *arguments, (u / 8, side.T))
    assert not found[2].isfinite().any()
    finite = torch.arange(tokens, device="cuda") != 2
    assert distance(found[finite], expected[finite]) < 1e-2


@pytest.mark.gpu
def test_an_update_far_below_the_rounding_survives_folding():
    weight = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    parts, stack = FORMATS["nf4"].quantize(weight), Stack("nf4", 4096, (4096,), (16,))
    a = torch.randn(16, 4096, device="cuda", dtype=torch.bfloat16)
    b = torch.randn(4096, 16, device="cuda", dtype=torch.bfloat16) * 2.5e-5
    update = b.float() @ a.float()  # 1e-4 of the weight; bfloat16 rounds at 2e-3
    folded, bare = (stack.expand(parts, torch.bfloat16, lora) for lora in ((a, b), None))
    survived = ((folded.float() - bare.float()) * update).sum() / update.square().sum()
    assert survived.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("window", "cap", "dim"), [(0, 0.0, 64), (9, 0.0, 64), (0, 2.0, 256), (40, 2.0, 72)]
)
@pytest.mark.parametrize(
    ("lengths", "common"),
    [([7, 64, 13, 1], 0), ([256, 256], 0), ([600], 0), ([90, 71, 70, 300], 70)],
)
def test_attention_equals_a_dense_mask(device, lengths, common, window, cap, dim):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    ids = [np.r_[[0] * common, [i + 1] * (n - common)].astype(int) for i, n in enumerate(lengths)]
    examples = Examples.of([np.array([each, each]) for each in ids])
    (batch,) = MicroBatcher(999, most_keys=999).rows(examples, np.arange(len(ids)), 0)
    (owners,), row = to_device(batch, torch.device(device))
    q, k, v = leaves = [
        torch.randn(len(owners), heads, dim, device=device, dtype=dtype, requires_grad=True)
        for heads in (6, 2, 2)
    ]
    behind = row.positions[:, None] - row.positions
    mask = (
        ((owners[:, None] == owners) | (owners == 0)) & (behind >= 0) & (behind < (window or 999))
    )
    wide_k, wide_v = (t.float().repeat_interleave(3, 1).transpose(0, 1) for t in (k, v))
    scores = 0.2 * q.float().transpose(0, 1) @ wide_k.mT
    scores = cap * torch.tanh(scores / cap) if cap else scores
    expected = (scores.masked_fill(~mask, -torch.inf).softmax(2) @ wide_v).transpose(0, 1)
    if device == "cpu":
        found = plain_attention(q, k, v, row.keys, row.host_bounds, Scoring(0.2, window, cap))
    else:
        found = fused_attention(q, k, v, *row[2:5], Scoring(0.2, window, cap))

    grad = torch.randn_like(found)
    assert distance(found, expected) < TOLERANCE[dtype]
    expected_grads = torch.autograd.grad(expected, leaves, grad.float())
    for ours, theirs in zip(torch.autograd.grad(found, leaves, grad), expected_grads, strict=True):
        assert distance(ours, theirs) < TOLERANCE[dtype]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 33), (HEAD_CHUNK_TOKENS + 3, 9001)])
@pytest.mark.parametrize("plain", [True, False])
def test_head_losses_equal_cross_entropy(device, dtype, tokens, vocabulary, plain):
    hidden = torch.randn(tokens, 32, device=device, dtype=dtype, requires_grad=True)
    weight, bias = (
        torch.randn(vocabulary, *n, device=device, dtype=dtype) * 0.3 for n in ([32], [])
    )
    targets, grad = (
        torch.randint(vocabulary, (tokens,), device=device),
        torch.rand(tokens).to(device),
    )
    head, logits = Projection(weight), hidden.float() @ weight.float().T
    if not plain:
        head = Projection(mapped(weight, hidden.device), bias, 0.7, 3.0, on_host=True)
        logits = 3 * torch.tanh(0.7 * (logits + bias) / 3)
    expected = functional.cross_entropy(logits, targets, reduction="none")
    if not plain:
        head = head._replace(room=head.new_room(max(tokens // 2, 3)).fill_(torch.nan))
    found = head_losses(hidden, head, targets)
    assert distance(found, expected) < TOLERANCE[dtype]
    assert distance(head.logits(hidden.detach()), logits) < TOLERANCE[dtype]
    ours, theirs = (torch.autograd.grad(loss, hidden, grad)[0] for loss in (found, expected))
    assert distance(ours, theirs) < TOLERANCE[dtype]


@pytest.mark.gpu
def test_a_mapped_tensor_takes_no_memory_on_the_card():
    values, before = torch.randn(1000, 1000), torch.cuda.memory_allocated()
    view = mapped(values, torch.device("cuda", 0))
    assert torch.cuda.memory_allocated() == before
    assert view.mul_(2).cpu().equal(2 * values)


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_dropout_drops_its_share_with_no_pattern(share):
    tokens, channels = torch.randint(-(2**31), 2**31, (2, 1000), dtype=torch.int32)
    kept = dropout(torch.ones(1000, 1000), tokens, channels, share)
    assert (kept == 0).float().mean().item() == pytest.approx(share, rel=0.02)
    assert kept.mean().item() == pytest.approx(1, rel=0.01)
    for masks in (kept, kept.T):  # independent masks correlate by about 1 / sqrt(1000)
        assert (masks.corrcoef() - torch.eye(1000)).std() < 1.1 / 1000**0.5

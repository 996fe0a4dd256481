"""Each kernel against its twin, and each twin against the library or formula that it stands for."""

from itertools import accumulate

import pytest
import torch
from torch.nn import functional

from engine.kernels.attention import fused_attention, plain_attention
from engine.kernels.dropout import dropout
from engine.kernels.formats import FORMATS, bnb
from engine.kernels.head import CHUNK_TOKENS, head_loss
from engine.kernels.matmul import Stack, expand, lora_matmul

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def distance(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["nf4", "fp4", "int8"])
@pytest.mark.parametrize("shape", [(200, 576), (64, 64), (40, 72)])
def test_expansion_equals_bitsandbytes(device, name, shape):
    weight = torch.randn(shape, device=device)
    if name == "int8":
        expected = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight.half())[:2])
    else:
        stored = bnb.quantize_4bit(weight, compress_statistics=True, quant_type=name)
        expected = bnb.dequantize_4bit(*stored)
    parts = FORMATS[name].quantize(weight)
    found = expand(Stack(name, (shape[0],), (0,)), parts, shape[1], torch.float32)
    assert distance(found, expected) < 1e-6
    assert sum(part.nbytes for part in parts) == FORMATS[name].stored_bytes(*shape, weight.dtype)


@pytest.mark.parametrize(
    ("device", "dtype", "fold"),
    [
        ("cpu", torch.float32, False),
        pytest.param("cuda", torch.bfloat16, False, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, True, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, True, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_stacked_lora_matmul_equals_the_formula(device, dtype, fold, name):
    def draw(*shape):
        return torch.randn(shape, device=device, dtype=dtype).mul_(0.3).requires_grad_()

    stack = Stack(name, (136, 64, 72), (5, 0, 40))
    parts = [p for n in stack.widths for p in FORMATS[name].quantize(draw(n, 192).detach())]
    x, a_q, a_v, b_q, b_v = leaves = (
        draw(37, 192), draw(5, 192), draw(40, 192), draw(136, 5), draw(72, 40),
    )  # fmt: skip
    b = torch.block_diag(b_q, x.new_zeros(64, 0), b_v)
    weight = expand(stack, parts, 192, torch.float32)
    expected = x.float() @ (weight + b.float() @ torch.cat([a_q, a_v]).float()).T
    found = torch.cat(lora_matmul(x, stack, parts, ([a_q, a_v], b), fold), dim=1)

    grad = torch.randn_like(found)
    assert distance(found, expected) < TOLERANCE[dtype]
    expected_grads = torch.autograd.grad(expected, leaves, grad.float(), retain_graph=True)
    for ours, theirs in zip(torch.autograd.grad(found, leaves, grad), expected_grads, strict=True):
        assert distance(ours, theirs) < TOLERANCE[dtype]


@pytest.mark.gpu
def test_an_update_far_below_the_rounding_survives_folding():
    weight = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    parts, stack = FORMATS["nf4"].quantize(weight), Stack("nf4", (4096,), (16,))
    a = torch.randn(16, 4096, device="cuda", dtype=torch.bfloat16)
    b = torch.randn(4096, 16, device="cuda", dtype=torch.bfloat16) * 2.5e-5
    update = b.float() @ a.float()  # 1e-4 of the weight; bfloat16 rounds at 2e-3
    folded, bare = (expand(stack, parts, 4096, torch.bfloat16, lora) for lora in ((a, b), None))
    survived = ((folded.float() - bare.float()) * update).sum() / update.square().sum()
    assert survived.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [[7, 64, 13, 1], [256, 256], [300]])
def test_attention_equals_a_dense_mask(device, lengths):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q, k, v = leaves = [
        torch.randn(sum(lengths), heads, 64, device=device, dtype=dtype, requires_grad=True)
        for heads in (6, 2, 2)
    ]
    mask = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool().to(device)
    expected = functional.scaled_dot_product_attention(
        *(t.float().transpose(0, 1) for t in leaves), mask, scale=0.2, enable_gqa=True
    ).transpose(0, 1)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    if device == "cpu":
        found = plain_attention(q, k, v, bounds, 0.2)
    else:
        found = fused_attention(q, k, v, bounds.cuda(), bounds, 0.2)

    grad = torch.randn_like(found)
    assert distance(found, expected) < TOLERANCE[dtype]
    expected_grads = torch.autograd.grad(expected, leaves, grad.float())
    for ours, theirs in zip(torch.autograd.grad(found, leaves, grad), expected_grads, strict=True):
        assert distance(ours, theirs) < TOLERANCE[dtype]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 33), (CHUNK_TOKENS + 3, 9001)])
def test_head_loss_equals_cross_entropy(device, dtype, tokens, vocabulary):
    hidden = torch.randn(tokens, 32, device=device, dtype=dtype, requires_grad=True)
    weight = torch.randn(vocabulary, 32, device=device, dtype=dtype) * 0.3
    targets = torch.randint(vocabulary, (tokens,), device=device)
    expected = functional.cross_entropy(hidden.float() @ weight.float().T, targets, reduction="sum")
    found = head_loss(hidden, weight, targets)
    assert distance(found, expected) < TOLERANCE[dtype]
    ours, theirs = (torch.autograd.grad(loss / 7, hidden)[0] for loss in (found, expected))
    assert distance(ours, theirs) < TOLERANCE[dtype]


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_dropout_drops_its_share_with_no_pattern(share):
    tokens, channels = torch.randint(-(2**31), 2**31, (2, 1000), dtype=torch.int32)
    kept = dropout(torch.ones(1000, 1000), tokens, channels, share)
    assert (kept == 0).float().mean().item() == pytest.approx(share, rel=0.02)
    assert kept.mean().item() == pytest.approx(1, rel=0.01)
    for masks in (kept, kept.T):  # independent masks correlate by about 1 / sqrt(1000)
        assert (masks.corrcoef() - torch.eye(1000)).std() < 1.1 / 1000**0.5

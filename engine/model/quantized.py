"""Tells from a checkpoint's settings in which format its matrices are stored."""

from typing import Any

from ..errors import UserError
from ..kernels.grouped import FRACTIONAL


def group_size(settings: dict[str, Any]) -> Any:
    """Of a GPTQ or AWQ checkpoint."""
    return settings.get("group_size", 128)


def stored_format(settings: dict[str, Any]) -> str | None:
    """The format's name; None for a checkpoint that is not quantized."""
    if not settings:
        return None
    method = str(settings.get("quant_method") or ("gptq" if "bits" in settings else "bitsandbytes"))
    if method == "bitsandbytes":
        if not settings.get("load_in_4bit"):
            return "int8"
        name = "nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4"
        return name if settings.get("bnb_4bit_use_double_quant") else f"{name}-single"
    if method not in ("gptq", "awq"):
        raise _unknown(f"is quantized with {method}")
    bits, group = settings.get("bits"), group_size(settings)
    keys = ("checkpoint_format", "format", "version")
    layout = str(next((settings[key] for key in keys if settings.get(key)), method)).lower()
    layouts, widths = (
        (("gptq", "gptq_v2", FRACTIONAL), (2, 3, 4, 8))
        if method == "gptq"
        else (("awq", "gemm"), (4,))
    )
    if layout not in layouts or settings.get("is_marlin_format"):
        raise _unknown(f"holds {method} weights in the layout of {layout or 'marlin'}")
    if bits not in widths or not isinstance(group, int):
        raise _unknown(f"holds {method} weights of {bits} bits in groups of {group}")
    if settings.get("dynamic") or settings.get("lm_head"):
        raise _unknown("quantizes its head, or some layers differently from others")
    return f"{layout if method == 'gptq' else method}-{bits}bit-{max(0, group)}g"


def _unknown(what: str) -> UserError:
    return UserError(
        f"model_name_or_path: this checkpoint {what}, which is not supported. Name a bitsandbytes, "
        "GPTQ or AWQ version, or the 16-bit original, which is quantized as it loads."
    )

"""The stock model cut into layers that load on their own, with adapters on top."""

# First, because peft would otherwise import bitsandbytes without that module's precaution.
from ..kernels import formats  # noqa: F401

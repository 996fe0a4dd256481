"""Makes a new GPU run the code that one from before Ampere would."""

from importlib.util import find_spec

import torch

from engine.kernels import support


def pretend_old_card(is_old: bool) -> None:
    """An old card has no Triton, and no cuDNN or flash attention."""
    vars(support)["find_spec"] = (lambda name: None) if is_old else find_spec
    support.has_kernels.cache_clear()
    torch.backends.cuda.enable_cudnn_sdp(not is_old)
    torch.backends.cuda.enable_flash_sdp(not is_old)

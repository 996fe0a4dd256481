"""Ranks at work: the DeepSpeed subclasses, transfers, the optimizer step, measurements."""

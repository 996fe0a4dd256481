"""From files to examples, steps and micro-batches."""

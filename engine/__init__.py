"""stagetune: pipeline-parallel LoRA and QLoRA training on DeepSpeed."""

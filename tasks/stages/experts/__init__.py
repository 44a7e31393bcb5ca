"""From clusters to LoRA adapters."""

"""LoRA training and generation."""

"""LoRA adapters, as peft and NeMo save them."""

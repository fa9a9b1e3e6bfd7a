"""Megatron's `GPTModel` with our layer."""

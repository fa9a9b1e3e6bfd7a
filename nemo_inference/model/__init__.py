"""Megatron's `GPTModel` around our compiled layers."""

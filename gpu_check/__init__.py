"""Proves and measures the GPU back end. `scripts/gpu_check` runs it."""

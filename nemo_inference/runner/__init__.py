"""A step in, tokens out: the KV cache, sampling and the ranks."""

"""NeMo's `/generate`, and Megatron-LM's `/api`."""

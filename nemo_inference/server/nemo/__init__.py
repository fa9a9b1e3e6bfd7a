"""NeMo's `/generate` and chat formats, and Megatron-LM's `/api`."""

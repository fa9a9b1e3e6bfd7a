"""Megatron-LM's and Megatron-Bridge's checkpoints. Their configs are read as NeMo's, whose weights are Megatron's."""

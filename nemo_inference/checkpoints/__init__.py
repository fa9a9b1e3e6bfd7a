"""A model's files in; one architecture, one tokenizer and Megatron's global weight layout out."""

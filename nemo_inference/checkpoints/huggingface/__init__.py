"""Hugging Face folders and hub models: reading and writing them."""

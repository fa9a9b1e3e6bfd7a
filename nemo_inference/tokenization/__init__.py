"""Tokenizers and chat templates, whichever format they came from."""

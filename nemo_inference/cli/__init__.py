"""The `nemo-inference` commands."""

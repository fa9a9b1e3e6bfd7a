"""`python -m nemo_inference` is the `nemo-inference` command."""

from nemo_inference.cli.main import main

main()

"""The arguments with which `convert` and `inspect` name a model."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

from nemo_inference.environment import warn_of_unread

if TYPE_CHECKING:
    from nemo_inference.checkpoints.checkpoint import Checkpoint

MODEL_HELP = "A .nemo archive, a Lightning or NeMo 2 checkpoint, a Hugging Face folder, or a name on the hub."
TOKENIZER_HELP = "A hub name, a folder or a SentencePiece file, if not the model's."

Model = Annotated[str, typer.Argument(help=MODEL_HELP)]
TokenizerName = Annotated[str | None, typer.Option(help=TOKENIZER_HELP)]
HparamsFile = Annotated[str | None, typer.Option(help="A Lightning checkpoint's config, if not its own.")]


def open_model(model: str, tokenizer: str | None, hparams_file: str | None) -> "Checkpoint":
    logging.basicConfig(format="%(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("nemo_inference").setLevel(logging.INFO)
    warn_of_unread((), "convert or inspect")
    from nemo_inference.checkpoints.formats import open_checkpoint  # brings torch, which --help should not wait for

    return open_checkpoint(model, tokenizer, hparams_file=hparams_file)

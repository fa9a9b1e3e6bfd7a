"""The arguments with which `convert` and `inspect` name a model."""

from typing import TYPE_CHECKING, Annotated

import typer

from nemo_inference.environment import LOG_OPTIONS, warn_of_unread

if TYPE_CHECKING:
    from nemo_inference.checkpoints.checkpoint import Checkpoint

MODEL_HELP = "A .nemo or .gguf file, a Lightning, NeMo 2 or Megatron checkpoint, a Hugging Face folder, or a hub name."
TOKENIZER_HELP = "A hub name, a folder or a SentencePiece file, if not the model's."
REVISION_HELP = "A branch, tag or commit of a model on the hub, if not main."
LENGTH_HELP = "The most tokens in a prompt and its output, if fewer than the model's."

Model = Annotated[str, typer.Argument(help=MODEL_HELP)]
TokenizerName = Annotated[str | None, typer.Option(help=TOKENIZER_HELP)]
Revision = Annotated[str | None, typer.Option(help=REVISION_HELP)]
HparamsFile = Annotated[str | None, typer.Option(help="A Lightning checkpoint's config, if not its own.")]


def open_model(
    model: str,
    tokenizer: str | None,
    hparams_file: str | None,
    revision: str | None,
    max_model_len: int | None = None,
    needs_weights: bool = True,
) -> "Checkpoint":
    warn_of_unread(LOG_OPTIONS, "convert or inspect")
    from nemo_inference.checkpoints import formats, random_weights  # they bring torch, which --help should not wait for

    if not (needs_weights or hparams_file) and formats.lacks_weights(model, revision):
        return random_weights.from_config(model, tokenizer, None, revision, max_model_len)
    return formats.open_checkpoint(
        model, tokenizer, hparams_file=hparams_file, revision=revision, max_model_len=max_model_len
    )

"""`nemo-inference convert`."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from nemo_inference.cli.models import HparamsFile, Model, Revision, TokenizerName, open_model
from nemo_inference.errors import StartupError
from nemo_inference.settings import Quantize

log = logging.getLogger(__name__)


def convert(
    model: Model,
    output: Annotated[
        Path, typer.Argument(help="A new archive if it ends in .nemo, and otherwise a new Hugging Face folder.")
    ],
    tokenizer: TokenizerName = None,
    hparams_file: HparamsFile = None,
    revision: Revision = None,
    quantize: Annotated[
        Quantize, typer.Option(help="Round the weights, and save them as compressed-tensors.")
    ] = Quantize.NONE,
) -> None:
    """Write a model as a .nemo archive or a Hugging Face folder."""
    output = Path(os.path.abspath(os.path.expanduser(output)))
    if output.suffix in (".ckpt", ".gz", ".tgz", ".tar", ".safetensors", ".gguf"):
        raise StartupError(f"{output.suffix} files are not written; name a .nemo file, or a folder")
    if quantize != Quantize.NONE and output.suffix == ".nemo":
        raise StartupError("a .nemo archive cannot hold quantised weights; with --quantize, name a folder")
    with _drafted(output) as draft:
        checkpoint = open_model(model, tokenizer, hparams_file, revision)
        if checkpoint.vision:
            raise StartupError(f"{model} takes images, and convert cannot write its vision tower")
        if checkpoint.quantization and quantize != Quantize.NONE:
            raise StartupError(f"{model} is already quantised, as {checkpoint.quantization}; leave --quantize out")
        if checkpoint.quantization:
            log.warning(
                "the quantised weights are written dequantised, as %s", str(checkpoint.dtype).removeprefix("torch.")
            )
        checkpoint.show_progress(checkpoint.architecture, range(checkpoint.architecture.num_layers))
        from safetensors import SafetensorError

        from nemo_inference.checkpoints.huggingface.writer import write_huggingface
        from nemo_inference.checkpoints.nemo.writer import write_nemo

        try:
            if output.suffix == ".nemo":
                write_nemo(checkpoint, draft)
            else:
                write_huggingface(checkpoint, draft, quantize)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
    log.info("wrote %s", output)


@contextmanager
def _drafted(output: Path) -> Iterator[Path]:
    """A path beside the output, which becomes the output only if all goes well."""
    _refuse_existing(output)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=output.parent) as scratch:
            yield (draft := Path(scratch, output.name))
            _refuse_existing(output)
            draft.rename(output)
    except OSError as error:
        raise StartupError(f"cannot write {output}: {error.strerror or error}") from error
    finally:
        signal.signal(signal.SIGTERM, previous)


def _refuse_existing(output: Path) -> None:
    if os.path.lexists(output):
        raise StartupError(f"{output} already exists, and convert never overwrites")

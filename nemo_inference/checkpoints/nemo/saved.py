"""A NeMo or Megatron checkpoint that has been found, and the steps from it to a `Checkpoint`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface.reader import MOST_PADDING
from nemo_inference.checkpoints.names import WORDS
from nemo_inference.checkpoints.nemo import distributed, rank_files
from nemo_inference.checkpoints.nemo.config import Config, describe, model_section, parse
from nemo_inference.checkpoints.nemo.supported import WHOLE_TE_LAYER
from nemo_inference.checkpoints.nemo.tokenizers import TokenizerSource, end_ids
from nemo_inference.checkpoints.nemo.weights import SavedWeights, checked
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import DTYPES
from nemo_inference.storage.documents import read_yaml
from nemo_inference.storage.files import Tree, require
from nemo_inference.tokenization.chat import ChatTemplate

log = logging.getLogger(__name__)

CONFIG = "model_config.yaml"
RANK_FILE = "model_weights.ckpt"


@dataclass(frozen=True)
class Saved:
    kind: str
    config: dict[str, Any]
    weights: Callable[[Architecture], SavedWeights]
    places: Sequence[Tree]  # where its tokenizer's files may be
    is_nemo: bool = True  # Megatron's configs take NeMo's keys here, but their models have no NeMo clients

    def open(self, values: dict[str, Any] | None, tokenizer_name: str | None, chat_template: str | None) -> Checkpoint:
        values = self.config if values is None else values
        config, (architecture, rope) = parse(values), describe(values, vocab_size=0)
        if config.name == WHOLE_TE_LAYER and (rope or config.activation != "gelu"):
            log.warning("NeMo's %s layer ignores rope and the activation, but this server applies them", config.name)
        weights = self.weights(architecture)
        rows = weights.vocabulary_rows()
        source = TokenizerSource(values, config, self.places, rows)
        tokenizer = source.named(tokenizer_name) if tokenizer_name else source.stored()
        architecture = replace(architecture, vocab_size=_vocab_size(config, rows, tokenizer.size))
        tensors = checked(weights, architecture, config.position_rows if architecture.learned_positions else 0)
        ends = {tokenizer.eos_id, *(config.own.eos_ids or end_ids(tokenizer))} - {None}
        if not ends:
            log.warning("the tokenizer names no EOS token, so a text ends only at its limit or on an end string")
        return Checkpoint(
            architecture,
            tokenizer,
            ChatTemplate(tokenizer, chat_template),
            frozenset(id for id in ends if id is not None and 0 <= id < architecture.vocab_size),
            DTYPES[tensors[WORDS + ".weight"].dtype],
            tensors,
            values if self.is_nemo else {},
            rope,
            f"{self.kind}, {weights.format}",
            generation_config=config.own.generation_config,
        )


def from_archive(tree: Tree, kind: str) -> Saved:
    config = model_section(read_yaml(require(tree, CONFIG)))
    if "model_weights" in tree.names():
        return Saved(kind, config, partial(distributed.read_weights, tree / "model_weights"), [tree])
    return Saved(kind, config, partial(read_ranks, tree, RANK_FILE, config), [tree])


def read_ranks(tree: Tree, name: str, stored_config: Mapping[str, Any], shape: Architecture) -> SavedWeights:
    sizes = (stored_config.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline"))
    files = rank_files.find_files(tree, name, *(size if isinstance(size, int) else 1 for size in sizes))
    return rank_files.read_weights(files, shape)


def _vocab_size(config: Config, rows: int, ids: int) -> int:
    if ids > rows != config.override_vocab_size:
        raise StartupError(f"the tokenizer has {ids} ids, but {WORDS}.weight has only {rows} rows")
    if rows - ids > max(MOST_PADDING, config.make_vocab_size_divisible_by * config.tensor_model_parallel_size):
        log.warning("the tokenizer has only %d of the model's %d ids", ids, rows)
    return min(rows, ids)

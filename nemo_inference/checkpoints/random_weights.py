"""Models of well-known shapes with random weights, for trying a machine without a download."""

import math
import zlib
from dataclasses import dataclass, replace
from itertools import count, islice, product
from string import ascii_lowercase

import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from nemo_inference.architecture import Architecture, AttentionSpec, LayerSpec, MlpSpec, NormSpec, RotarySpec
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.errors import StartupError
from nemo_inference.storage.tensor import ALL
from nemo_inference.tokenization.chat import ChatTemplate
from nemo_inference.tokenization.tokenizer import Tokenizer

ROTARY_BASE = 500_000.0

_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
_ROW_STEP = 17


def llama_shape(
    layers: int, hidden_size: int, heads: int, kv_heads: int, intermediate_size: int, vocab_size: int = 128_256
) -> Architecture:
    head_size = hidden_size // heads
    attention = AttentionSpec(heads, kv_heads, head_size, RotarySpec(Rope(ROTARY_BASE).frequencies(head_size)))
    layer = LayerSpec(attention, MlpSpec(intermediate_size, "silu", gated=True))
    return Architecture((layer,) * layers, hidden_size, vocab_size, 8192, NormSpec("rms", 1e-5), tied_embeddings=False)


SHAPES = {
    "tiny": llama_shape(2, 64, 4, 2, 128, 512),
    "llama-3.2-1b": replace(llama_shape(16, 2048, 32, 8, 8192), tied_embeddings=True),
    "llama-3-8b": llama_shape(32, 4096, 32, 8, 14336),
    "llama-3-70b": llama_shape(80, 8192, 64, 8, 28672),
}


@dataclass(frozen=True)
class _Random:
    """A matrix's rows are overlapping runs of one short list of draws, so billions of weights take no time to make."""

    name: str
    size: tuple[int, ...]

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()))
        if len(self.size) == 1:
            return (1 + torch.randn(self.size, generator=generator) / 10).bfloat16()[rows]
        height, width = self.size
        draws = torch.randn(height * _ROW_STEP + width, generator=generator) / math.sqrt(width)
        return draws.bfloat16().as_strided(self.size, (_ROW_STEP, 1))[rows, columns].contiguous()


def random_checkpoint(shape_name: str, chat_template: str | None = None) -> Checkpoint:
    if not (shape := SHAPES.get(shape_name.lower())):
        raise StartupError(f"--random-weights needs a built-in shape as MODEL, one of {', '.join(SHAPES)}")
    tokenizer = _tokenizer(shape.vocab_size)
    eos_ids = frozenset({shape.vocab_size - 1})
    tensors = {slot.name: _Random(slot.name, slot.shape) for slot in slots(shape)}
    return Checkpoint(shape, tokenizer, ChatTemplate(tokenizer, chat_template), eos_ids, torch.bfloat16, tensors)


def _tokenizer(size: int) -> Tokenizer:
    """Text is encoded as bytes. The other ids are made-up words, and the last two are BOS and EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    pieces = [*alphabet, *islice(words, size - len(alphabet) - 2)]
    backend = Backend(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    return Tokenizer(
        PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE)
    )

"""Random weights for a well-known shape or for a config.json, for trying a machine without a download."""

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

from nemo_inference.architecture import (
    Architecture,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RecurrenceSpec,
    RotarySpec,
)
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.generation import sampling_defaults
from nemo_inference.checkpoints.huggingface import hub, reader
from nemo_inference.checkpoints.huggingface.config import read_model_config
from nemo_inference.checkpoints.huggingface.files import DTYPES
from nemo_inference.checkpoints.huggingface.schemes import Form, read_scheme
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.names import PRECISE
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.errors import StartupError
from nemo_inference.settings import Quantize
from nemo_inference.storage.quantized import BITS, Quantized
from nemo_inference.storage.tensor import ALL, StoredTensor
from nemo_inference.tokenization.chat import ChatTemplate
from nemo_inference.tokenization.tokenizer import Origin, Tokenizer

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


def _nemotron_h_shape(pattern: str, dense: Architecture, mamba: RecurrenceSpec) -> Architecture:
    """With the attention's and the MLP's sizes of `dense`."""
    kinds = {
        "M": LayerSpec(None, None, recurrence=mamba),
        "*": LayerSpec(replace(dense.first_attention, rotary=RotarySpec()), None),
        "-": LayerSpec(None, replace(dense.first_mlp, activation="squared_relu", gated=False)),
    }
    return replace(dense, layers=tuple(kinds[letter] for letter in pattern))


SHAPES = {
    "tiny": llama_shape(2, 64, 4, 2, 128, 512),
    "tiny-hybrid": _nemotron_h_shape(
        "M*-M", llama_shape(1, 64, 4, 2, 128, 512), RecurrenceSpec("mamba2", 8, 2, 16, 16, 4, conv_bias=True)
    ),
    "llama-3.2-1b": replace(llama_shape(16, 2048, 32, 8, 8192), tied_embeddings=True),
    "llama-3-8b": llama_shape(32, 4096, 32, 8, 14336),
    "llama-3-70b": llama_shape(80, 8192, 64, 8, 28672),
    "nemotron-h-8b": _nemotron_h_shape(
        "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
        llama_shape(1, 4096, 32, 8, 21504, 131_072),
        RecurrenceSpec("mamba2", 128, 8, 128, 64, 4, conv_bias=True),
    ),
}


@dataclass(frozen=True)
class _Random:
    """A matrix's rows are overlapping runs of one short list of draws, so billions of weights take no time to make."""

    name: str
    size: tuple[int, ...]
    dtype: torch.dtype

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()))
        if len(self.size) == 1:
            return (1 + torch.randn(self.size, generator=generator) / 10).to(self.dtype)[rows]
        height, width = self.size[0], math.prod(self.size[1:])
        draws = torch.randn(height * _ROW_STEP + width, generator=generator) / math.sqrt(width)
        matrix = draws.to(self.dtype).as_strided((height, width), (_ROW_STEP, 1))
        return matrix.view(self.size)[rows, columns].contiguous()


@dataclass(frozen=True)
class _RandomCodes:
    """The same draws, taken for the codes of a quantised matrix whose weights are about as large."""

    draws: _Random
    form: Form

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Quantized:
        kind, inputs = self.form.kind, self.draws.size[1]
        size, spread = min(self.form.columns or inputs, inputs), 2 ** (BITS[kind] - 3)
        values = (self.draws.read(rows).float() * math.sqrt(inputs)).clamp(-3.5, 3.5) * spread
        if kind == "fp4":
            codes = values.abs().round().char() + 8 * (values < 0).char()
        else:
            codes = values.to(torch.float8_e4m3fn).view(torch.int8) if kind == "fp8" else values.round().char()
        scales = torch.full((len(codes), -(-inputs // size)), inputs**-0.5 / spread).bfloat16().float()
        return Quantized(kind, codes, scales, size, None if self.form.symmetric else scales / 2).columns(columns)


@dataclass(frozen=True)
class _RandomLike:
    """Quantised as another matrix is, if that one is. The rows overlap as `_Random`'s do."""

    random: _Random
    model: StoredTensor

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor | Quantized:
        wanted = range(self.random.size[0])[rows]
        if not isinstance(form := self.model.read(slice(wanted.start, wanted.start + 1), columns), Quantized):
            return self.random.read(rows, columns)
        generator = torch.Generator().manual_seed(zlib.crc32(self.random.name.encode()) + wanted.start)
        draws = torch.rand(len(wanted) * _ROW_STEP + form.shape[1], generator=generator) * 2 - 1
        if form.kind == "fp8":
            codes, largest = (draws * 448).to(torch.float8_e4m3fn).view(torch.int8), 448
        elif form.kind == "fp4":
            codes, largest = (draws * 8 + 8).clamp(max=15).to(torch.int8), 6
        else:
            codes = (draws * (largest := 2 ** (BITS[form.kind] - 1))).floor().to(torch.int8)

        def matrix(values: Tensor, like: Tensor) -> Tensor:
            return values.as_strided((len(wanted), like.shape[1]), (_ROW_STEP, 1))

        size = math.sqrt(3 / self.random.size[1])
        scales = matrix((1 + draws.flip(0) / 4) * size / largest, form.scales)
        offsets = None if form.offsets is None else matrix(draws * size / 8, form.offsets)
        return replace(form, codes=matrix(codes, form.codes), scales=scales, offsets=offsets)


def random_checkpoint(
    model: str, chat_template: str | None = None, revision: str | None = None, max_model_len: int | None = None
) -> Checkpoint:
    if not (shape := SHAPES.get(model.lower())):
        if "/" in model or hub.is_local(model):
            return from_config(model, None, chat_template, revision, max_model_len)
        shapes = ", ".join(SHAPES)
        raise StartupError(f"--random-weights needs as MODEL a Hugging Face model, or one of {shapes}")
    if revision:
        raise StartupError(f"--revision goes with a name on the Hugging Face hub, and {model} is a built-in shape")
    tokenizer = _tokenizer(shape.vocab_size)
    template, eos_ids = ChatTemplate(tokenizer, chat_template), frozenset({shape.vocab_size - 1})
    return Checkpoint(shape, tokenizer, template, eos_ids, torch.bfloat16, random_tensors(shape)).limited(max_model_len)


def from_config(
    model: str, tokenizer_name: str | None, chat_template: str | None, revision: str | None, max_model_len: int | None
) -> Checkpoint:
    """A Hugging Face model's language model, with a made-up tokenizer if it has none."""
    folder = hub.config_folder(model, revision)
    (family, config, shape, rope), scheme = read_model_config(folder, max_model_len), read_scheme(folder)
    generation = reader.read_generation_config(folder, config)
    if tokenizer_name or any((folder / name).exists() for name in hub.VOCABULARIES):
        tokenizer = reader.read_tokenizer(tokenizer_name or model, None if tokenizer_name else folder, config)
        shape, ends = replace(shape, vocab_size=min(shape.vocab_size, tokenizer.size)), generation["eos_token_id"]
    else:
        tokenizer, ends = _tokenizer(max(3, shape.vocab_size)), []
    stated = config.dtype or config.get_text_config().dtype
    dtype = stated if stated in DTYPES.values() else torch.float32
    tensors = random_tensors(shape, dtype)
    for slot in slots(shape) if scheme.forms else ():
        is_matrix = slot.layer is not None and len(slot.columns) == 1 and slot.module not in PRECISE
        if is_matrix and not scheme.ignores(family.base + family.sources(slot)[0].name.removesuffix(".weight")):
            tensors[slot.name] = _RandomCodes(_Random(slot.name, slot.shape, dtype), scheme.forms[0])
    return Checkpoint(
        shape,
        tokenizer,
        ChatTemplate(tokenizer, chat_template),
        frozenset(id for id in (tokenizer.eos_id, *ends) if id is not None and 0 <= id < shape.vocab_size),
        dtype,
        tensors,
        rope=rope,
        family=family,
        format=f"Hugging Face {config.model_type}, from config.json alone: no weights were checked",
        generation_config=sampling_defaults(generation),
        quantization=scheme.name,
    ).limited(max_model_len)


def random_tensors(shape: Architecture, dtype: torch.dtype = torch.bfloat16) -> dict[str, StoredTensor]:
    return {slot.name: _Random(slot.name, slot.shape, dtype) for slot in slots(shape)}


def random_like(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Random tensors, each of which is quantised as the checkpoint's is."""
    tensors = random_tensors(checkpoint.architecture)
    is_quantized = checkpoint.quantization or checkpoint.rounding != Quantize.NONE
    for slot in slots(checkpoint.architecture) if is_quantized else ():
        if len(slot.columns) == 1:
            tensors[slot.name] = _RandomLike(
                _Random(slot.name, slot.shape, torch.bfloat16), checkpoint.tensors[slot.name]
            )
    return tensors


def _tokenizer(size: int) -> Tokenizer:
    """Text is encoded as bytes. The other ids are made-up words, and the last two are BOS and EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())[: size - 2]
    words = ("Ġ" + "".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    pieces = [*alphabet, *islice(words, size - len(alphabet) - 2)]
    backend = Backend(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    source = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)
    return Tokenizer(source, origin=Origin({"library": None}))

"""`nemo-inference inspect`."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from nemo_inference.architecture import AttentionSpec, ExpertsSpec, MlpSpec, RecurrenceSpec
from nemo_inference.cli.models import LENGTH_HELP, HparamsFile, Model, Revision, TokenizerName, open_model
from nemo_inference.settings import DType, Quantize

if TYPE_CHECKING:
    from nemo_inference.checkpoints.checkpoint import Checkpoint


def inspect(
    model: Model,
    tokenizer: TokenizerName = None,
    hparams_file: HparamsFile = None,
    dtype: Annotated[DType, typer.Option(help="The dtype to count memory in; auto is as stored.")] = DType.AUTO,
    quantize: Annotated[Quantize, typer.Option(help="Count memory with the weights so rounded.")] = Quantize.NONE,
    tensors: Annotated[bool, typer.Option("--tensors", help="Also list every tensor, in Megatron's layout.")] = False,
    revision: Revision = None,
    max_model_len: Annotated[int | None, typer.Option(min=2, help=LENGTH_HELP)] = None,
) -> None:
    """Check a model without loading it. Print what it holds, the parallel sizes that fit, and a rank's memory."""
    checkpoint = open_model(model, tokenizer, hparams_file, revision, max_model_len, needs_weights=False)
    from nemo_inference.checkpoints import quantization  # brings torch, which --help should not wait for
    from nemo_inference.checkpoints.layout import slots

    checkpoint = quantization.quantize(checkpoint, quantize)
    shape, console = checkpoint.architecture, Console(markup=False, highlight=False, emoji=False)
    for label, text in _facts(checkpoint):
        typer.echo(f"{label:<12}{text}")
    name = _dtype_name(checkpoint) if dtype == DType.AUTO else dtype.value
    note = _on_cpu(name, _dtype_name(checkpoint))
    if checkpoint.quantization or quantize != Quantize.NONE:
        note += " but for the quantised matrices"
    typer.echo(f"\nMemory for each rank, in {name}{note}:")
    console.print(_memory(checkpoint, 4 if name == "float32" else 2))
    typer.echo(f"\n--pipeline-parallel, up to {shape.num_layers}, divides these by about its number of stages.")
    if tensors:
        typer.echo()
        for slot in slots(shape):
            typer.echo(f"{slot.name:<60} {list(slot.shape)}")


def _on_cpu(counted: str, stored: str) -> str:
    """How a CPU's memory differs from the table's."""
    if counted == "bfloat16" or (counted == "float32" and stored != "bfloat16"):
        return ""
    if stored != "bfloat16":
        return " (twice this on CPU)"
    return " (half the weights on CPU)" if counted == "float32" else " (twice the cache on CPU)"


def _facts(checkpoint: "Checkpoint") -> Iterator[tuple[str, str]]:
    from nemo_inference.checkpoints.layout import parameters

    shape, tokenizer = checkpoint.architecture, checkpoint.tokenizer
    attention, norm = shape.first_attention, shape.norm
    biases = {"QKV": attention.qkv_bias, "projection": attention.projection_bias, "MLP": shape.first_mlp.bias}
    yield "Format", checkpoint.format
    yield "Parameters", f"{parameters(shape):,} in {len(checkpoint.tensors)} tensors, {_dtype_name(checkpoint)}"
    if checkpoint.quantization:
        yield "Quantised", checkpoint.quantization
    yield "Layers", f"{shape.num_layers} of width {shape.hidden_size}"
    yield from _by_kind("Attention", [_attention(it.attention) if it.attention else None for it in shape.layers])
    yield from _by_kind(
        "Recurrence", [_recurrence(layer.recurrence) if layer.recurrence else None for layer in shape.layers]
    )
    yield from _by_kind(
        "MLP", [_feed_forward(layer.mlp, layer.experts) if layer.mlp else None for layer in shape.layers]
    )
    yield "Norm", f"{norm.kind} norm{', times 1 + its weight' * norm.plus_one}, epsilon {norm.epsilon:g}"
    yield "Biases", ", ".join(name for name, is_there in biases.items() if is_there) or "none"
    yield "Positions", f"{shape.context_length}, {_positions(checkpoint)}"
    yield "Vocabulary", f"{shape.vocab_size} ids, {'tied' if shape.tied_embeddings else 'untied'} embeddings"
    if tokenizer.origin.settings["library"] is None:  # made up, for a folder that has only a config
        return
    ends = ", ".join(map(str, sorted(checkpoint.eos_ids))) or "none"
    library = tokenizer.origin.settings["library"].replace("megatron", "GPT-2 BPE")
    yield "Tokenizer", f"{library}, BOS {'none' if tokenizer.bos_id is None else tokenizer.bos_id}, EOS {ends}"
    yield "Chat", ", ".join(checkpoint.nemo_chat_formats) or ("Jinja" if tokenizer.source.chat_template else "none")
    if checkpoint.vision:
        yield "Images", "taken in chat; the vision tower, which rank 0 holds, is not checked or counted here"


def _by_kind(label: str, layers: list[str | None]) -> Iterator[tuple[str, str]]:
    """A line for each kind of layer."""
    for text, count in Counter(filter(None, layers)).items():
        yield label, text if count == len(layers) else f"{text} (in {count} of the layers)"


def _attention(spec: AttentionSpec) -> str:
    extras = f", a window of {spec.window}" * bool(spec.window) + ", query and key norms" * spec.query_key_norms
    extras += f", a soft cap of {spec.soft_cap:g}" * bool(spec.soft_cap) + ", sinks" * spec.sinks
    if spec.latent:
        return f"{spec.num_heads} heads of size {spec.head_size}, latent of rank {spec.latent.kv_rank}{extras}"
    return f"{spec.num_heads} heads of size {spec.head_size}, {spec.num_kv_heads} key-value heads{extras}"


def _recurrence(spec: RecurrenceSpec) -> str:
    kind = "Mamba-2" if spec.kind == "mamba2" else "gated delta"
    return f"{kind}, {spec.num_heads} heads in {spec.num_groups} groups, states of {spec.key_size} x {spec.head_size}"


def _feed_forward(mlp: MlpSpec, experts: ExpertsSpec | None) -> str:
    if not experts:
        return _mlp(mlp)
    shared = f", and a shared one of width {experts.shared.intermediate_size}" if experts.shared else ""
    return f"{experts.router.top_k} of {experts.num_experts} experts of {_mlp(mlp)}{shared}"


def _mlp(spec: MlpSpec) -> str:
    return f"width {spec.intermediate_size}, {'gated ' * spec.gated}{spec.activation}"


def _positions(checkpoint: "Checkpoint") -> str:
    shape = checkpoint.architecture
    if not any(layer.attention and layer.attention.rotary_size for layer in shape.layers):
        return "learned" if shape.learned_positions else "with no embedding"
    if (rope := checkpoint.rope) is None:
        return "rotary, by type of layer"
    parts = [f"rotary with base {rope.base:.10g}"]
    parts += [f"on {rope.share:.0%} of a head"] * (rope.share != 1)
    parts += [f"divided by {rope.stretch:g}"] if rope.stretch else []
    parts += [f"Llama 3.1 scaling by {rope.llama3.factor:g}"] if rope.llama3 else []
    parts += [f"{rope.other_scaling} scaling"] if rope.other_scaling else []
    return ", ".join(parts)


def _memory(checkpoint: "Checkpoint", value_bytes: int) -> Table:
    from nemo_inference.checkpoints.layout import slots
    from nemo_inference.checkpoints.quantization import WeightSizes, tensor_parallel_sizes

    shape, weights = checkpoint.architecture, WeightSizes(checkpoint)
    table = Table(box=None, pad_edge=False)
    for heading in (
        "--tensor-parallel",
        "Weights",
        "KV cache, a token",
        "A whole context",
        *["A state"] * shape.is_recurrent,
    ):
        table.add_column(heading, justify="right")
    for ranks in tensor_parallel_sizes(checkpoint):
        shard = shape.shard(ranks)
        attentions, length = [layer.attention for layer in shard.layers if layer.attention], shard.context_length
        context = sum(it.cached_values * min(length, it.window or length) for it in attentions)
        token = sum(it.cached_values for it in attentions)
        sizes = weights.total(slots(shard, local=True), value_bytes), token * value_bytes, context * value_bytes
        state = 4 * sum(layer.recurrence.state_values for layer in shard.layers if layer.recurrence)
        table.add_row(str(ranks), *map(_size, sizes), *[_size(state)] * bool(state))
    return table


def _dtype_name(checkpoint: "Checkpoint") -> str:
    return str(checkpoint.dtype).removeprefix("torch.")


def _size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"

"""Loads a stage's weights into megatron-core's `GPTModel`, and runs a batch through it."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from torch import Tensor

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.kernels.interface import Batch, Kernels
from nemo_inference.kernels.ops import Linear
from nemo_inference.kernels.weights import WeightStore
from nemo_inference.model.adapters import HeldAdapters
from nemo_inference.model.layers import Embedding, OutputLayer
from nemo_inference.model.lowering import lower_layers
from nemo_inference.model.shard import Shard
from nemo_inference.model.tensor_parallel import TensorParallelGroup


class Model:
    """One rank's part of some of the layers; by default, the whole model."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        tp_group: TensorParallelGroup | None = None,
        layers: range | None = None,
    ) -> None:
        self.tp_group = tp_group = tp_group or TensorParallelGroup()
        self.shard = shard = Shard(checkpoint, tp_group.rank, tp_group.size)
        self.weights = weights = WeightStore(shard.read)
        self.kernels = kernels
        layers = layers or range(shard.whole.num_layers)
        self.is_first, self.is_last = layers.start == 0, layers.stop == shard.whole.num_layers
        program = lower_layers(shard.architecture, layers, tp_group.size, tp_group.rank)
        with ThreadPoolExecutor(1) as pool:  # reading and packing leave the GIL free for an import
            megatron = pool.submit(import_module, "nemo_inference.model.megatron_core")
            # Megatron's own embedding and output layer need unpacked weights, which would hold a tied matrix twice.
            # Ours come first, so that the largest matrices are unpacked while little else is in memory.
            embedding = Embedding(shard, kernels, weights, tp_group) if self.is_first else None
            output_layer = OutputLayer(shard, kernels, weights, tp_group) if self.is_last else None
            compiled = kernels.compile(program, weights, tp_group)
        self.gpt = megatron.result().skeleton(shard, tp_group, self.is_first, self.is_last)
        self.gpt.embedding, self.gpt.decoder.layers[0].program = embedding, compiled
        if output_layer:
            self.gpt.output_layer = output_layer
        self.gpt.eval()
        self.adapters = HeldAdapters(shard, kernels)
        matrices = (op for op in program.ops if isinstance(op, Linear) and not op.precise)
        self.weight_size = max(weights.itemsize(op.weight) for op in matrices)

    def __call__(
        self, batch: Batch, hidden: Tensor | None = None, images: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """The last stage gives its first rank float32 logits, [wanted tokens, vocabulary].
        Any other gives the residual stream, which the next takes as `hidden`, and overwrites.
        The first may take `images`: the indices of some tokens, and embeddings to use in place of theirs."""
        if not self.is_first:
            self.gpt.set_input_tensor(hidden)
        if self.is_last:
            self.gpt.output_layer.batches[:] = [] if batch.adapters is None else [batch]
        embedded = None
        if images:
            embedded = self.gpt.embedding(batch.tokens, batch.positions).index_copy_(0, *images)
        out: Tensor = self.gpt(batch.tokens, batch.positions, None, decoder_input=embedded, packed_seq_params=batch)
        return out[0] if self.is_last else out

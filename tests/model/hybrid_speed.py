"""The speed of hybrid models on the CPU kernels, in bfloat16 with random weights. `scripts/check_hybrids` runs this."""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_inference.architecture import LayerSpec, MlpSpec
from nemo_inference.bench import limit
from nemo_inference.checkpoints.layout import parameters
from nemo_inference.checkpoints.random_weights import random_checkpoint, random_tensors
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.query import Query
from nemo_inference.settings import Settings

PROMPT, OUTPUT, ROUNDS = 512, 32, 3
LENGTHS = 2017, 20_001  # a snapshot is at the last multiple of 32 before a prompt's end
_COMMON = {"vocab_size": 8192, "max_position_embeddings": 32_768, "dtype": "bfloat16", "tie_word_embeddings": False}
# The published widths of Nemotron 3 Nano 30B-A3B and Qwen3.5-27B, with fewer layers, experts and token ids.
CONFIGS = {
    "nemotron-3": {
        **{"model_type": "nemotron_h", "hybrid_override_pattern": "MEMEMEM*", "hidden_size": 2688},
        **{"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128},
        **{"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "chunk_size": 128},
        **{"n_routed_experts": 24, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5},
        **{"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    },
    "qwen3.5": {
        **{"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 3},
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        **{"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 48},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
}


def prefill_weights(shape):
    """Those that a prompt's token multiplies. The last layer's MLP runs only for tokens that need logits."""
    return replace(shape, layers=(*shape.layers[:-1], replace(shape.layers[-1], mlp=None))).layer_weights


def dense_twin(shape):
    """Layers of the hybrid's own attention and a gated MLP, in which a prompt's token multiplies as many weights."""
    count, attention = sum(bool(it.attention or it.recurrence) for it in shape.layers), shape.first_attention
    left = prefill_weights(shape) - count * attention.matrix_weights(shape.hidden_size)
    width = 64 * round(left / (count - 1) / (3 * shape.hidden_size) / 64)
    return replace(shape, layers=(LayerSpec(attention, MlpSpec(width, "silu", gated=True)),) * count)


def random_ids(count):
    return random.choices(range(_COMMON["vocab_size"]), k=count)


class Served:
    """The engine, with no HTTP."""

    def __init__(self, checkpoint, shape, stack):
        checkpoint = replace(checkpoint, architecture=shape, tensors=random_tensors(shape))
        loaded = LoadedModel(Settings(speculation=False), checkpoint)
        self.frontend = loaded.start()
        stack.callback(loaded.stop)
        self.seconds(random_ids(64), 2)

    def seconds(self, prompt, new_tokens=OUTPUT):
        """To the first token, and for each later one."""
        times = [time.perf_counter()]
        for _, outputs in self.frontend.engine.buffer.put([Query(prompt, new_tokens)], streaming=True):
            times += [time.perf_counter()] * sum(it.token is not None for it in outputs)
        return times[1] - times[0], (times[-1] - times[1]) / (new_tokens - 1)


def medians(rounds):
    return map(statistics.median, zip(*rounds, strict=True))


def ours(checkpoint, _):
    shape, rounds, bandwidths = checkpoint.architecture, ([], []), []
    with ExitStack() as stack:
        models = [Served(checkpoint, it, stack) for it in (shape, dense_twin(shape))]
        engines = [it.frontend.description for it in models]
        for _ in range(ROUNDS):
            bandwidths.append(limit.measure(engines[0]).bytes_per_second)
            for model, times in zip(models, rounds, strict=True):
                times.append(model.seconds(random_ids(PROMPT)))
    bandwidth = statistics.median(bandwidths)
    print(f"  {parameters(shape) / 1e9:.2f} billion parameters; {engines[0].kernels} reads {bandwidth / 1e9:.1f} GB/s")
    for name, engine, (prefill, decode) in zip(("hybrid", "dense"), engines, map(medians, rounds), strict=True):
        share = limit.bytes_read(engine, 1) / bandwidth / decode
        print(
            f"  {name}: one caller {1 / decode:.1f} tokens/s, {share:.0%} of the limit; prefill {PROMPT / prefill:.0f}"
        )


def recurrent_layer(checkpoint, _):
    """The rounds alternate, and each goes on from the prefix cache's snapshot of so long a text."""
    shape, texts, memory = checkpoint.architecture, [random_ids(it) for it in LENGTHS], []
    with ExitStack() as stack:
        layer = Served(checkpoint, replace(shape, layers=(replace(shape.layers[0], mlp=None),)), stack)
        for text in texts:
            layer.seconds(text)
            memory.append(psutil.Process().memory_info().rss >> 20)
        rounds = [[layer.seconds(text + random_ids(PROMPT)) for text in texts] for _ in range(2 * ROUNDS - 1)]
    for length, resident, times in zip(LENGTHS, memory, zip(*rounds, strict=True), strict=True):
        prefill, decode = medians(times)
        print(
            f"  one recurrent layer after {length} tokens: {prefill / PROMPT * 1e3:.2f} ms a prompt token, "
            f"{decode * 1e3:.1f} ms a new token, {resident} MiB resident"
        )


@torch.inference_mode()
def transformers(_, folder):
    torch.set_num_threads(len(psutil.Process().cpu_affinity()))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    draws = torch.randn(1_000_003) / model.config.hidden_size**0.5  # drawing each weight would take half a minute
    for tensor in (*model.to_empty(device="cpu").eval().parameters(), *model.buffers()):
        for part in tensor.view(-1).split(len(draws)):
            part.copy_(draws[: len(part)] + (tensor.dim() == 1))
    rounds = []
    for length in 64, PROMPT, PROMPT:
        ids, cache, times = torch.randint(_COMMON["vocab_size"], (1, length)), None, [time.perf_counter()]
        for _ in range(OUTPUT // 4):
            reply = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            ids, cache = reply.logits.argmax(2), reply.cache
            times.append(time.perf_counter())
        rounds.append((length / (times[1] - times[0]), (len(times) - 2) / (times[-1] - times[1])))
    prefill, decode = map(max, zip(*rounds[1:], strict=True))
    print(f"  transformers: one caller {decode:.1f} tokens/s; prefill {prefill:.0f}")


PARTS = {"ours": ours, "layer": recurrent_layer, "transformers": transformers}


def main():
    parser = argparse.ArgumentParser(prog="scripts/check_hybrids", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=CONFIGS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(CONFIGS[name] | _COMMON))
            print(name, flush=True)
            for part in options.parts:
                gc.collect()  # the models before
                PARTS[part](random_checkpoint(folder), folder)


if __name__ == "__main__":
    main()

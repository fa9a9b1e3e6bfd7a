"""The same shape and requests on transformers' continuous batching."""

import time
from typing import Any

import torch
import transformers

from gpu_check import load
from gpu_check.server import CheckSize
from nemo_inference.bench.workloads import Request
from nemo_inference.checkpoints.random_weights import ROTARY_BASE, SHAPES

_MOST_SECONDS = 60


def transformers_rate(scale: CheckSize, device: str) -> float:
    """Output tokens a second, until all requests have ended or a minute has passed."""
    shape = SHAPES[scale.shape]
    config = transformers.AutoConfig.for_model(
        "llama",
        num_hidden_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        num_attention_heads=shape.first_attention.num_heads,
        num_key_value_heads=shape.first_attention.num_kv_heads,
        intermediate_size=shape.first_mlp.intermediate_size,
        vocab_size=shape.vocab_size,
        max_position_embeddings=shape.context_length,
        tie_word_embeddings=shape.tied_embeddings,
        rope_parameters={"rope_type": "default", "rope_theta": ROTARY_BASE},
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    sampling = {"do_sample": True, "temperature": load.TEMPERATURE, "top_p": load.TOP_P, "top_k": 0}
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(eos_token_id=-1, **sampling),
        transformers.ContinuousBatchingConfig(
            max_requests_per_batch=scale.callers, num_blocks=3 * scale.callers, max_batch_tokens=2048 // scale.shrink
        ),
    )
    manager.start()
    try:
        _run(manager, load.workload(2, shape.vocab_size, 8 * min(2, scale.shrink)))  # to warm it up
        return _run(manager, load.workload(scale.callers, shape.vocab_size, scale.shrink))
    finally:
        manager.stop(block=True, hard_stop=True)


def _run(manager: Any, requests: list[Request]) -> float:
    start, made, unfinished = time.perf_counter(), {}, len(requests)
    for request in requests:
        manager.add_request(request.prompt, max_new_tokens=request.tokens, streaming=True)
    while unfinished and time.perf_counter() - start < _MOST_SECONDS:
        if result := manager.get_result(timeout=1):
            if result.error:
                raise RuntimeError(result.error)
            made[result.request_id] = len(result.generated_tokens)
            unfinished -= result.is_finished()
    return sum(made.values()) / (time.perf_counter() - start)

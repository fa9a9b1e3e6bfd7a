import shutil

import pytest
import sentencepiece
import torch
from transformers import AutoTokenizer

from nemo_inference.settings import DType, KernelChoice
from tests.support.models import (
    DISTILGPT2,
    FAMILIES,
    SMOL,
    assert_matches_transformers,
    chosen,
    corpus,
    edit_json,
    load_reference,
    reference_greedy,
    reference_logprobs,
    save_tiny,
)
from tests.support.servers import in_process

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Über den Wolken, 東京 and 🦊"]
LARGER = ["EleutherAI/pythia-160m", "ibm-granite/granite-3.1-1b-a400m-instruct"]
PASSAGE = (
    "The harbour froze early that year, and the ferry stayed at its mooring until March. People crossed on foot, "
    "following a line of spruce branches that the pilot had set into the ice. By the time the thaw came, the island's "
    "one shop had run out of coffee, lamp oil and patience, in that order. Nobody could remember a longer winter."
)
TINY = {
    "llama": {},
    "llama tied, biased, in shards": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "shard_size": "30KB",
    },
    "llama with spare rows": {"spare_rows": 9},
    "llama with wide heads": {"head_dim": 20, "num_key_value_heads": 1, "hidden_act": "relu2"},
    "llama with linear scaling": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
    **FAMILIES,
    "mistral with no window": {"kind": "mistral", "sliding_window": None},
    "qwen3 with a window": {"kind": "qwen3", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0},
    "qwen2 with a window in its last layer": {
        "kind": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "nemotron with biases": {"kind": "nemotron", "attention_bias": True, "mlp_bias": True},
    "llama in float16": {"dtype": torch.float16},
    "gpt2": {"kind": "gpt2"},
    "gpt2 untied, erf": {"kind": "gpt2", "tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 50},
    "gpt2 relu": {"kind": "gpt2", "activation_function": "relu"},
}


@pytest.mark.parametrize("kernels", [KernelChoice.CPU, KernelChoice.TORCH])
@pytest.mark.parametrize("model", [DISTILGPT2, SMOL, *(pytest.param(it, marks=pytest.mark.slow) for it in LARGER)])
def test_float32_greedy_tokens_equal_transformers(model, kernels):
    reference, tokenizer = load_reference(model), AutoTokenizer.from_pretrained(model)
    tolerance, relative = (3e-3, 2e-4) if "pythia" in model else (3e-4, 0)  # its logits are in the hundreds
    with in_process(model, dtype=DType.FLOAT32, kernels=kernels) as server:
        reply = server.generate(*PROMPTS, greedy=True, tokens_to_generate=24, compute_logprob=True)
    for prompt, ids, logprobs, text in zip(
        PROMPTS, reply["token_ids"], reply["logprob"], reply["sentences"], strict=True
    ):
        assert ids == reference_greedy(reference, tokenizer.encode(prompt), 24)
        assert text == tokenizer.decode(ids, skip_special_tokens=True)
        assert logprobs == pytest.approx(
            chosen(reference_logprobs(reference, ids), ids).tolist(), abs=tolerance, rel=relative
        )


@pytest.mark.parametrize("model", [DISTILGPT2, SMOL])
def test_bfloat16_is_no_further_from_float32_than_transformers_own(model):
    with in_process(model, dtype=DType.BFLOAT16) as server:
        reply = server.generate(PASSAGE, greedy=True, tokens_to_generate=1, compute_logprob=True)
    ids, ours = reply["token_ids"][0], torch.tensor(reply["logprob"][0])
    exact, theirs = (
        chosen(reference_logprobs(load_reference(model, dtype), ids), ids) for dtype in (torch.float32, torch.bfloat16)
    )
    assert 0 < (ours - exact).abs().mean() <= (theirs - exact).abs().mean()


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model_gives_transformers_whole_distributions(tmp_path, name):
    folder = save_tiny(tmp_path, **TINY[name])
    with in_process(folder) as server:
        assert_matches_transformers(server, folder)


def test_a_model_with_only_a_sentencepiece_file_gets_its_tokens(tmp_path):
    save_tiny(tmp_path, spare_rows=30)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    options = {"vocab_size": 330, "model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()), model_prefix=tmp_path / "tokenizer", **options
    )
    text, processor = "the quick fox 🦊 sleeps", sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    with in_process(tmp_path) as server:
        reply = server.generate(text, tokens_to_generate=1)
    assert reply["token_ids"][0][:-1] == processor.encode(text)
    assert reply["sentences"][0].startswith(text)


def test_every_eos_id_of_the_generation_config_ends_a_text(tiny, tiny_model, tmp_path):
    ids = tiny.generate([5], greedy=True, tokens_to_generate=9)["token_ids"][0]
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[2, ids[4]])
    end = ids.index(ids[4], 1)
    with in_process(folder) as server:
        assert server.generate([5], greedy=True)["token_ids"] == [ids[: end + 1]]
        assert server.complete([5], temperature=0)["usage"]["completion_tokens"] == end

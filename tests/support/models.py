"""Real models by name, and tiny random ones saved as transformers saves them."""

import json
import random
from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"

WORDS = "the a fox dog river stone runs sleeps over under quick slow red blue and but café naïve 東京 . , !".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
FAMILIES = {
    "mistral": {"kind": "mistral", "sliding_window": 20, "num_key_value_heads": 1},
    "qwen2": {"kind": "qwen2", "tie_word_embeddings": True, "num_key_value_heads": 1},
    "qwen3": {"kind": "qwen3", "head_dim": 16},
    "llama 3": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "nemotron": {"kind": "nemotron"},
}
_SPECIALS = ["<unk>", "<s>", "</s>"]
_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 84,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 700,
}
_GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 128}


def corpus():
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=12)) for _ in range(200)]


def byte_level_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=311, special_tokens=_SPECIALS, initial_alphabet=alphabet)
    backend.train_from_iterator(corpus(), trainer)
    return _wrap(backend)


def sentencepiece_tokenizer():
    """As Llama 2's: a marker for spaces, byte pieces for rare characters, and BOS by default."""
    backend = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces = _SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)]
    backend.train_from_iterator(corpus(), trainers.BpeTrainer(vocab_size=341, special_tokens=pieces))
    state = json.loads(backend.to_str())
    del state["added_tokens"][len(_SPECIALS) :]
    backend = Tokenizer.from_str(json.dumps(state))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return _wrap(backend)


def _wrap(backend):
    return transformers.PreTrainedTokenizerFast(
        chat_template=TEMPLATE, tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def tiny_config(kind="llama", vocab_size=311, **options):
    options = deepcopy((_GPT2 if kind == "gpt2" else _LLAMA) | options)
    return transformers.AutoConfig.for_model(kind, vocab_size=vocab_size, bos_token_id=1, eos_token_id=2, **options)


def save_tiny(
    folder, kind="llama", tokenizer=None, spare_rows=0, dtype=torch.float32, shard_size="1GB", stacked=False, **options
):
    tokenizer = tokenizer or byte_level_tokenizer()
    config = tiny_config(kind, len(tokenizer) + spare_rows, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # the usual start, with biases of 0 and norms of 1, would hide mistakes
        for weight in {it.data_ptr(): it for it in model.state_dict().values()}.values():  # with learned buffers
            weight.add_(torch.randn_like(weight) * 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not stacked)
    tokenizer.save_pretrained(folder)
    return str(folder)


def assert_matches_transformers(server, folder):
    reply = server.generate(list(range(3, 103)), tokens_to_generate=8, all_probs=True, random_seed=0)
    ours = torch.tensor(reply["full_logprob"][0])
    expected = reference_logprobs(load_reference(folder), reply["token_ids"][0], 311)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_reference(model, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager").eval()


@torch.no_grad()
def reference_logprobs(reference, ids, vocab_size=None):
    """[len(ids) - 1, vocabulary]: row i is the distribution of token i + 1."""
    return reference(torch.tensor([ids])).logits[0, :-1, :vocab_size].float().log_softmax(-1)


def chosen(logprobs, ids):
    return logprobs[range(len(ids) - 1), ids[1:]]


@torch.no_grad()
def reference_greedy(reference, prompt, count, **options):
    ids = torch.tensor([prompt])
    return reference.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, pad_token_id=0, **options
    )[0].tolist()

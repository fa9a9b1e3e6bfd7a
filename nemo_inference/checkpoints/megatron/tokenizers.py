"""Turns Megatron's tokenizer options into the `tokenizer` section of a NeMo config."""

from collections.abc import Mapping
from typing import Any

from nemo_inference.checkpoints.huggingface.hub import VOCABULARIES
from nemo_inference.checkpoints.nemo.config import OWN_SECTION
from nemo_inference.storage.files import Tree

_COPIES = "tokenizer"  # the folder of an iteration in which Megatron may save the tokenizer's files
# What Megatron's first SentencePieceTokenizer added, before megatron-core had tokenizers.
_OLD_SPECIALS = {"cls_token": "<CLS>", "sep_token": "<SEP>", "eos_token": "<EOD>", "mask_token": "<MASK>"}


def with_tokenizer(config: dict[str, Any], options: Mapping[str, Any], folder: Tree) -> dict[str, Any]:
    is_saved = any(map((folder / _COPIES).get, VOCABULARIES))
    own = {
        **config.get(OWN_SECTION, {}),
        "add_special_tokens": not options.get("tokenizer_hf_no_include_special_tokens"),
        "tokenizer_folder": _COPIES if is_saved else None,
        "chat_template": options.get("chat_template"),
    }
    return config | {"tokenizer": _section(options, folder), OWN_SECTION: own}


def _section(options: Mapping[str, Any], folder: Tree) -> dict[str, Any]:
    """A kind that we do not know is refused when it is needed, so that --tokenizer can replace it."""

    def file(option: str, copy: str) -> object:
        return f"{_COPIES}/{copy}" if folder.get(f"{_COPIES}/{copy}") else options.get(option)

    specials = {"additional_special_tokens": options.get("special_tokens")}
    match kind := options.get("tokenizer_type"):
        case "HuggingFaceTokenizer" | "SFTTokenizer":
            return {"library": "huggingface", "type": options.get("tokenizer_model"), "use_fast": True, **specials}
        case "GPT2BPETokenizer":
            files = {"vocab_file": file("vocab_file", "vocab.json"), "merge_file": file("merge_file", "merges.txt")}
            return {"library": "megatron", "type": kind, **files, **specials}
        case "SentencePieceTokenizer" | "GPTSentencePieceTokenizer" | "Llama2Tokenizer":
            is_old = options.get("legacy_tokenizer", "tokenizer_sentencepiece_legacy" not in options)
            named = _OLD_SPECIALS if is_old and kind == "SentencePieceTokenizer" else None
            model = file("tokenizer_model", "tokenizer.model")
            return {"library": "sentencepiece", "model": model, "special_tokens": named, **specials}
        case "TikTokenizer" if options.get("tiktoken_pattern") in (None, "v2"):  # which is NeMo's
            return {
                "library": "tiktoken",
                "vocab_file": file("tokenizer_model", "tokenizer.json"),
                "vocab_size": options.get("vocab_size"),
                "num_special_tokens": options.get("tiktoken_num_special_tokens"),
                "special_tokens": options.get("tiktoken_special_tokens") or options.get("special_tokens"),
            }
        case "TikTokenizer":
            return {"library": "megatron", "type": f"{kind} with tiktoken_pattern {options['tiktoken_pattern']}"}
        case _:
            return {"library": "megatron", "type": kind}

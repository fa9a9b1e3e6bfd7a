"""Builds the tokenizer that a GGUF file describes, with its chat templates, and finds the ids that end a text."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from nemo_inference.errors import StartupError
from nemo_inference.tokenization.sentence_piece import for_transformers, merges
from nemo_inference.tokenization.tokenizer import Tokenizer

_SPACE = "▁"
_PADDING = re.compile(r"\[PAD\d+\]")  # the converter's name for a spare row of the embedding
_ADDED = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
# A file has room for too few ids, so these control tokens end a text too, as they do in llama.cpp.
_ENDS = """
    </s> <eos> <|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|>
    <end_of_turn> <｜end▁of▁sentence｜>
""".split()  # noqa: RUF001, SIM905

_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a piece that is in the vocabulary is a token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # Unicode's NFC comes first


# A file only names its pre-tokenizer.
_SPLITTINGS = {
    name: splitting
    for aliases, splitting in {
        "gpt-2 phi-2": _Splitting((_GPT2,)),
        "mpt olmo": _Splitting((_GPT2,), composes=True),
        "refact smollm starcoder": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama-v3 llama3": _Splitting((_words(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": _Splitting((_words(r"\p{N}{1,3}"),)),
        "deepseek-r1-qwen qwen2": _Splitting((_words(r"\p{N}"),), composes=True),
        "pixtral tekken": _Splitting((_cased_words(r"\p{N}"),), whole_words=True, adds_bos=True),
        "gpt-4o": _Splitting((_cased_words(r"\p{N}{1,3}", _SUFFIX + "?"),)),
    }.items()
    for name in aliases.split()
}


def read_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    keys = _keys(metadata)
    if (model := keys.get("model")) not in ("gpt2", "llama"):
        raise StartupError(f"the model {model!r} is not supported, only gpt2 and llama; name one with --tokenizer")
    if missing := {"tokens", "token_type", "merges" if model == "gpt2" else "scores"} - keys.keys():
        raise StartupError(f"the metadata lacks tokenizer.ggml.{min(missing)}")
    tokens = list(zip(keys["tokens"], keys["token_type"], strict=True))
    while _PADDING.fullmatch(tokens[-1][0]):
        tokens.pop()
    backend, adds_bos = (_byte_level if model == "gpt2" else _sentence_piece)(keys, tokens)
    # Phi-3's own tokenizer drops the spaces after its markers, which the file has no key to say.
    strips = model == "llama" and metadata.get("general.architecture") == "phi3"
    backend.add_tokens([_added(text, kind, strips) for text, kind in tokens if kind in _ADDED])
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    roles = {role: id for role, name in names.items() if 0 <= (id := keys.get(f"{name}_token_id", -1)) < len(tokens)}
    before = ["bos"] if keys.get("add_bos_token", adds_bos) and "bos" in roles else []
    after = ["eos"] if keys.get("add_eos_token") and "eos" in roles else []
    if before or after:
        specials = [{"id": role, "ids": [roles[role]], "tokens": [tokens[roles[role]][0]]} for role in before + after]
        backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=specials)
    return Tokenizer(for_transformers(backend, [], roles))


def chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """As transformers holds them: by name, if there are several."""
    prefix = "tokenizer.chat_template"
    named = {key.removeprefix(prefix + "."): it for key, it in metadata.items() if key.startswith(prefix + ".")}
    default: str | None = metadata.get(prefix)
    return named | ({"default": default} if default else {}) if named else default


def end_ids(metadata: Mapping[str, Any], tokenizer: Tokenizer) -> set[int]:
    named = {text: id for text in _ENDS if (id := tokenizer.special_id(text)) is not None}
    if "<|return|>" in named:  # in gpt-oss's format, <|end|> only ends one message of a reply
        named.pop("<|end|>", None)
    stated = (_keys(metadata).get(f"{name}_token_id") for name in ("eos", "eot", "eom"))
    return {id for id in (*named.values(), *stated, tokenizer.eos_id) if isinstance(id, int)}


def _keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key.removeprefix("tokenizer.ggml."): it for key, it in metadata.items() if key.startswith("tokenizer.ggml.")
    }


def _added(text: str, kind: int, strips: bool) -> AddedToken:
    rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
    return AddedToken(text, special=kind != TokenType.USER_DEFINED, normalized=False, rstrip=rstrip)


def _vocabulary(tokens: list[tuple[str, int]]) -> dict[str, int]:
    """Added tokens at the end are left out: they get the same ids when they are added, and then are plain text."""
    vocabulary = {text: id for id, (text, _) in enumerate(tokens)}
    if len(vocabulary) == len(tokens):
        while vocabulary and tokens[len(vocabulary) - 1][1] in _ADDED:
            vocabulary.popitem()
    return vocabulary


def _byte_level(keys: Mapping[str, Any], tokens: list[tuple[str, int]]) -> tuple[Any, bool]:
    """The tokenizer, and whether its kind adds BOS."""
    if (splitting := _SPLITTINGS.get(keys.get("pre", ""))) is None:
        raise StartupError(
            f"the pre-tokenizer {keys.get('pre')!r} is not supported; name the model's tokenizer with --tokenizer. "
            f"Those that are supported: {', '.join(sorted(_SPLITTINGS))}"
        )
    pairs = [tuple(merge.split(" ", 1)) for merge in keys["merges"]]
    backend = Backend(models.BPE(_vocabulary(tokens), pairs, ignore_merges=splitting.whole_words))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentence_piece(keys: Mapping[str, Any], tokens: list[tuple[str, int]]) -> tuple[Any, bool]:
    ordinary = sorted(
        (id for id, (_, kind) in enumerate(tokens) if kind == TokenType.NORMAL), key=lambda id: -keys["scores"][id]
    )
    unknown = next((text for text, kind in tokens if kind == TokenType.UNKNOWN), None)
    pairs, options = merges([tokens[id][0] for id in ordinary]), {"unk_token": unknown} if unknown else {}
    backend = Backend(models.BPE(_vocabulary(tokens), pairs, fuse_unk=True, byte_fallback=True, **options))
    adds_space = keys.get("add_space_prefix", True)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * adds_space)
    return backend, True

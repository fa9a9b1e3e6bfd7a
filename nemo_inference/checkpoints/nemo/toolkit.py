"""NeMo's own tiktoken, byte-level and regex tokenizers, which come with the extra [nemo].

NeMo's classes read the files and encode. Decoding is done on bytes here, because theirs breaks a
character that spans two tokens.
"""

import io
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Span, explained
from nemo_inference.tokenization.sentence_piece import VOCABULARY_MIB, for_transformers, merges
from nemo_inference.tokenization.tokenizer import BYTE_ALPHABET, Origin, Tokenizer

LIBRARIES = ("tiktoken", "byte-level", "regex")
_PACKAGE = "nemo.collections.common.tokenizers."
_FILE_KEYS = {"tiktoken": ["vocab_file"], "byte-level": [], "regex": ["model", "vocab_file"]}
_TIKTOKEN_OPTIONS = ("pattern", "vocab_size", "num_special_tokens", "special_tokens")
_BYTE_OPTIONS = ("vocab_size", "_eos_id", "_pad_id", "_bos_id")
_OLD_BYTES = {"vocab_size": 259, "_pad_id": 256, "_bos_id": 257, "_eos_id": 258}
_SPELLING = {byte: character for character, byte in BYTE_ALPHABET.items()}


@dataclass(frozen=True)
class _Vocabulary:
    tokens: list[bytes | str]  # by id; a special token is a string
    pattern: str | None  # cuts a text into words
    has_merges: bool = False


class ToolkitTokenizer(Tokenizer):
    def __init__(self, native: Any, vocabulary: _Vocabulary, origin: Origin) -> None:
        self._native = native
        self._tokens = vocabulary.tokens
        super().__init__(_for_transformers(native, vocabulary), origin=origin, adds_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._native.text_to_ids(text))

    def piece(self, id: int) -> str:
        return self.visible_bytes(id).decode(errors="replace")


def load(section: Mapping[str, Any], find: Callable[[str], Span], has_old_bytes: bool) -> Tokenizer:
    library = section["library"]
    if not all(map(find_spec, ["nemo", "tiktoken"] if library == "tiktoken" else ["nemo"])):
        raise StartupError(
            f"this checkpoint's {library} tokenizer needs NeMo's code; "
            "run pip install '.[nemo]' in a checkout of nemo-inference"
        )
    files = {key: find(key).read(VOCABULARY_MIB) for key in _FILE_KEYS[library]}
    # NeMo reads only from paths, and prints as it does.
    with (
        explained(f"NeMo cannot load this checkpoint's {library} tokenizer"),
        tempfile.TemporaryDirectory() as scratch,
        redirect_stdout(io.StringIO()),
    ):
        paths = {key: Path(scratch, key + ".json") for key in files}
        for key, path in paths.items():
            path.write_text(files[key].decode("utf-8-sig"), encoding="utf-8", newline="")
        if library == "tiktoken":
            native, vocabulary, options = _tiktoken(section, paths["vocab_file"])
        elif library == "regex":
            native, vocabulary, options = _regex(paths["model"], paths["vocab_file"])
        else:
            native, vocabulary, options = _bytes(section, has_old_bytes)
        return ToolkitTokenizer(native, vocabulary, Origin({"library": library, "type": library, **options}, files))


def _tiktoken(section: Mapping[str, Any], path: Path) -> tuple[Any, _Vocabulary, dict[str, Any]]:
    module = import_module(_PACKAGE + "tiktoken_tokenizer")
    options = {key: section[key] for key in _TIKTOKEN_OPTIONS if key in section}
    size = len(json.loads(path.read_bytes())) + options.get("num_special_tokens", 1000)
    native = module.TiktokenTokenizer(
        str(path), **{"vocab_size": min(size, module.DEFAULT_TIKTOKEN_MAX_VOCAB)} | options
    )
    pattern = options.get("pattern", module.PATTERN_TIKTOKEN)
    return native, _Vocabulary([*native.special_tokens, *native.token2id], pattern, has_merges=True), options


def _regex(pattern: Path, vocabulary: Path) -> tuple[Any, _Vocabulary, dict[str, Any]]:
    native = import_module(_PACKAGE + "regex_tokenizer").RegExTokenizer().load_tokenizer(str(pattern), str(vocabulary))
    specials = {native.pad_id, native.bos_id, native.eos_id, native.mask_id, native.sep_id}
    tokens = [token if id in specials else token.encode() for id, token in enumerate(native.vocab)]
    return native, _Vocabulary(tokens, native.regex + "|."), {}


def _bytes(section: Mapping[str, Any], is_old: bool) -> tuple[Any, _Vocabulary, dict[str, Any]]:
    options = {key: section[key] for key in _BYTE_OPTIONS if key in section} or (_OLD_BYTES if is_old else {})
    if section.get("special_tokens"):
        raise StartupError("tokenizer.special_tokens is not supported")
    native = import_module(_PACKAGE + "bytelevel_tokenizers").ByteLevelTokenizer(**options)
    if not 256 <= native.vocab_size <= 1 << 16:
        raise StartupError(f"its vocab_size is {native.vocab_size}")
    named = {native.pad_id: "<pad>", native.bos_id: "<s>", native.eos_id: "</s>"}
    tokens = [named.get(id) or (bytes([id]) if id < 256 else f"<unused_{id}>") for id in range(native.vocab_size)]
    return native, _Vocabulary(tokens, None), options


def _for_transformers(native: Any, vocabulary: _Vocabulary) -> Any:
    """As a byte-level BPE, which decoding, grammars and `convert` all understand."""
    spelled = [token if isinstance(token, str) else _spell(token) for token in vocabulary.tokens]
    specials: Sequence[str] = [token for token in vocabulary.tokens if isinstance(token, str)]
    ids = {token: id for id, token in enumerate(spelled)}
    if vocabulary.pattern and not vocabulary.has_merges:
        model: Any = models.WordLevel(ids, unk_token=spelled[native.unk_id])
    else:
        ordinary = [_spell(token) for token in vocabulary.tokens if isinstance(token, bytes)]
        model = models.BPE(ids, merges(ordinary), ignore_merges=True)
    backend = tokenizers.Tokenizer(model)
    words = [pre_tokenizers.Split(tokenizers.Regex(vocabulary.pattern), "isolated")] if vocabulary.pattern else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*words, pre_tokenizers.ByteLevel(False, False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return for_transformers(backend, specials, {"bos": native.bos_id, "eos": native.eos_id, "pad": native.pad_id})


def _spell(token: bytes) -> str:
    return "".join(_SPELLING[byte] for byte in token)

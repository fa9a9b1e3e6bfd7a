"""Finds the files that a NeMo config's `tokenizer` section names, and builds the tokenizer."""

import os
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import GPT2Tokenizer

from nemo_inference.checkpoints.huggingface import hub
from nemo_inference.checkpoints.huggingface.reader import load_tokenizer
from nemo_inference.checkpoints.nemo import toolkit
from nemo_inference.checkpoints.nemo.config import Config
from nemo_inference.errors import StartupError
from nemo_inference.storage.documents import read_json
from nemo_inference.storage.files import Folder, Span, Tree, explained, is_inside, require
from nemo_inference.tokenization.sentence_piece import VOCABULARY_MIB, SentencePieceTokenizer
from nemo_inference.tokenization.tokenizer import Origin, Tokenizer

_GPT2 = "openai-community/gpt2"
_GPT2_TYPES = ("GPT2BPETokenizer", "megatron-gpt-345m")
_HASH = re.compile(r"^[0-9a-f]{32}_")
_WITH_BYTE_DECODER = ("GPT2Tokenizer", "Qwen2Tokenizer")  # in their slow form, NeMo's default
_TEMPLATES = "additional_chat_templates"
_LLAMA31_ENDS = ("<|eom_id|>", "<|eot_id|>", "<|end_of_text|>")
_REMEDY = "put it beside the checkpoint, or name a tokenizer with --tokenizer"


class TokenizerSource:
    def __init__(self, values: Mapping[str, Any], config: Config, places: Sequence[Tree], rows: int) -> None:
        section = values.get("tokenizer")
        self._section = {key: it for key, it in section.items() if it is not None} if isinstance(section, dict) else {}
        self._version = str(values.get("nemo_version", ""))
        self._config = config
        self._places = places
        self._rows = rows

    def stored(self) -> Tokenizer:
        library, kind = self._section.get("library"), self._section.get("type")
        if library == "huggingface":
            return self._huggingface(str(kind or ""))
        if library == "megatron" and kind in _GPT2_TYPES:
            return self._gpt2()
        if library == "sentencepiece" or (library, kind) == ("megatron", "GPTSentencePieceTokenizer"):
            return self._sentencepiece()
        if self._section.get("additional_special_tokens"):
            raise StartupError(f"tokenizer.additional_special_tokens is not supported with the library {library!r}")
        if library in toolkit.LIBRARIES:
            return toolkit.load(self._section, self._file, self._has_old_bytes())
        if library is None:
            raise StartupError("the config lacks tokenizer.library; name a tokenizer with --tokenizer")
        named = f"type {kind!r}" if library == "megatron" else f"library {library!r}"
        raise StartupError(f"the config's tokenizer.{named} is not supported; name a tokenizer with --tokenizer")

    def named(self, name: str) -> Tokenizer:
        """A SentencePiece file, a folder, or a name on the hub."""
        if os.path.isfile(path := os.path.expanduser(name)):
            return SentencePieceTokenizer(Span.of(Path(path)))
        folder = Folder(hub.folder(name, hub.SMALL_FILES))
        if not any(map(folder.get, ("tokenizer.json", "tokenizer_config.json", "config.json"))):
            if model := folder.get("tokenizer.model"):
                return SentencePieceTokenizer(model)
            if vocabulary := folder.get("vocab.json"):
                return _byte_pairs(vocabulary, require(folder, "merges.txt"), {})
        return self._wrap(load_tokenizer(folder.path), hub.lasting_name(name))

    def _file(self, *keys: str) -> Span:
        """The file that the first of these keys names, or failing that the next."""
        values = [str(self._section[key]) for key in keys if key in self._section]
        if not values:
            raise StartupError(f"the config lacks tokenizer.{keys[0]}; name a tokenizer with --tokenizer")
        for value in values:
            if span := self._find(value):
                return span
        raise StartupError(f"the tokenizer's file {values[0]!r} (tokenizer.{keys[0]}) is missing; {_REMEDY}")

    def _find(self, value: str) -> Span | None:
        """Paths are those of the machine that trained, so a file of the same base name will do."""
        if os.path.isabs(value) and os.path.isfile(value):
            return Span.of(Path(value))
        path = value.removeprefix("nemo:")
        base = PurePosixPath(path).name
        for place in self._places:
            alike = (name for name in place.names() if _HASH.sub("", name) == _HASH.sub("", base))
            if span := next(filter(None, map(place.get, [path, base, *alike])), None):
                return span
        return Span.of(Path(value)) if os.path.isfile(value) else None

    def _sentencepiece(self) -> Tokenizer:
        """NeMo adds special tokens only in its legacy mode."""
        is_legacy = self._section.get("sentencepiece_legacy", True)
        if self._section.get("additional_special_tokens") and not is_legacy:
            raise StartupError("tokenizer.additional_special_tokens is not supported without sentencepiece_legacy")
        named = self._special_tokens() if is_legacy else {}
        additional = named.pop("additional_special_tokens", [])
        if not all(isinstance(token, str) and token for token in [*named.values(), *additional]):
            raise StartupError("the config's tokenizer.special_tokens must be strings")
        return SentencePieceTokenizer(self._file("model", "tokenizer_model"), named, additional)

    def _gpt2(self) -> Tokenizer:
        if "vocab_file" in self._section:
            return _byte_pairs(self._file("vocab_file"), self._file("merge_file"), self._special_tokens())
        with explained("the config names no tokenizer.vocab_file, so GPT-2's is needed"):
            folder = Folder(hub.folder(_GPT2, ["vocab.json", "merges.txt"]))
        return _byte_pairs(require(folder, "vocab.json"), require(folder, "merges.txt"), self._special_tokens())

    def _huggingface(self, name: str) -> Tokenizer:
        if self._section.get("vocab_file") and self._section.get("merge_file") and name.endswith("gpt2"):
            return self._gpt2()
        own = self._config.own.tokenizer_folder
        if own or not (os.path.isabs(name) and os.path.isdir(name)):
            inner = [own] if own else [name, PurePosixPath(name).name, "nemo_tokenizer"]
            folders = (place / path for place in self._places for path in inner if is_inside(path))
            if folder := next((it for it in folders if any(map(it.get, hub.VOCABULARIES))), None):
                return self._wrap(self._load(folder), name)
            if own:
                raise StartupError(f"the tokenizer in {self._places[0] / own} is missing; name one with --tokenizer")
        if not name:
            raise StartupError("the config lacks tokenizer.type; name a tokenizer with --tokenizer")
        try:
            folder = Folder(hub.folder(name, hub.SMALL_FILES))
        except StartupError as error:
            raise StartupError(f"the tokenizer is missing ({error}); {_REMEDY}") from error
        return self._wrap(self._load(folder), name)

    def _load(self, folder: Tree) -> Any:
        """transformers reads from disk, so it gets a copy of the files whose names it knows."""
        listed = [*folder.names(), *(f"{_TEMPLATES}/{name}" for name in (folder / _TEMPLATES).names())]
        files = {name: folder.get(name) for name in listed if any(fnmatch(name, it) for it in hub.SMALL_FILES)}
        if "vocab_file" in self._section:
            is_pairs = "merge_file" in self._section
            files["vocab.json" if is_pairs else "tokenizer.model"] = self._file("vocab_file")
            files |= {"tokenizer.json": None, "merges.txt": self._file("merge_file") if is_pairs else None}
        with tempfile.TemporaryDirectory() as scratch:
            try:
                Path(scratch, _TEMPLATES).mkdir()
                for name, span in files.items():
                    if span:
                        Path(scratch, name).write_bytes(span.read(VOCABULARY_MIB))
                source = load_tokenizer(Path(scratch))
            except (StartupError, OSError) as error:
                raise StartupError(str(error).replace(scratch, str(folder))) from error
        _add_special_tokens(source, self._special_tokens())
        return source

    def _wrap(self, source: Any, name: str) -> Tokenizer:
        is_slow = not self._section.get("use_fast", False)
        source.chat_template = self._config.own.chat_template or source.chat_template
        with explained(f"cannot use the tokenizer {name}"):
            return Tokenizer(
                source,
                self._config.own.bos_id,
                origin=Origin({"library": "huggingface", "type": name}),
                pieces_are_text=is_slow and type(source).__name__ in _WITH_BYTE_DECODER,
                adds_special_tokens=self._config.own.add_special_tokens,
            )

    def _special_tokens(self) -> dict[str, Any]:
        with explained("cannot use the config's tokenizer.special_tokens"):
            given = self._section.get("special_tokens", {})
            given = {"additional_special_tokens": given} if isinstance(given, list) else given
            tokens = {role: it for role, it in given.items() if it}
            extra = [*tokens.pop("additional_special_tokens", []), *self._section.get("additional_special_tokens", [])]
        return tokens | ({"additional_special_tokens": extra} if extra else {})

    def _has_old_bytes(self) -> bool:
        """NeMo 2.3 gave its byte-level tokenizer other special ids, and 512 ids in place of 259."""
        step = self._config.make_vocab_size_divisible_by * max(1, self._config.tensor_model_parallel_size)
        is_old = re.match(r"1\.|2\.[012]\.", self._version) is not None
        return self._rows < 512 or (is_old and self._rows == -(-259 // step) * step)


def end_ids(tokenizer: Tokenizer) -> set[int]:
    """For a config that lists none. Llama 3.1 ends a tool call and a turn with tokens of their own."""
    others = map(tokenizer.special_id, _LLAMA31_ENDS) if tokenizer.special_id(_LLAMA31_ENDS[0]) is not None else ()
    return {id for id in (tokenizer.eos_id, *others) if id is not None}


def _byte_pairs(vocabulary: Span, merges: Span, special_tokens: dict[str, Any]) -> Tokenizer:
    files = {"vocab_file": vocabulary.read(VOCABULARY_MIB), "merge_file": merges.read(VOCABULARY_MIB)}
    ids = read_json(vocabulary, VOCABULARY_MIB)
    with explained(f"cannot read the tokenizer in {vocabulary.name} and {merges.name}"):
        lines = files["merge_file"].decode("utf-8-sig").splitlines()
        pairs: Any = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
        _check_merges(ids, pairs)
        source = GPT2Tokenizer(vocab=ids, merges=pairs)
        _add_special_tokens(source, special_tokens)
        settings = {"library": "megatron", "type": _GPT2_TYPES[0], "special_tokens": special_tokens or None}
        return Tokenizer(source, origin=Origin(settings, files), adds_special_tokens=False)


def _check_merges(tokens: Collection[str], pairs: Sequence[Sequence[str]]) -> None:
    """A file that is cut at a line's end still parses. A few tokens may have been added by hand, without a merge."""
    unmade = set(tokens) - set(map("".join, pairs))
    lost = sum(any(it[:cut] in tokens and it[cut:] in tokens for cut in range(1, len(it))) for it in unmade)
    if lost > len(tokens) // 10:
        raise ValueError(f"the merges are cut off or are another vocabulary's; {lost} tokens have none")


def _add_special_tokens(source: Any, tokens: dict[str, Any]) -> None:
    with explained("cannot use the config's tokenizer.special_tokens"):
        if tokens:
            source.add_special_tokens(dict(tokens), replace_extra_special_tokens=False)
    for role, stand_in in ("eos_token", "sep_token"), ("bos_token", "cls_token"):  # as NeMo fills them in
        if getattr(source, role) is None and getattr(source, stand_in) is not None:
            setattr(source, role, getattr(source, stand_in))

"""Text to ids and back, safe to share between threads."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


BYTE_ALPHABET = _byte_alphabet()


@dataclass(frozen=True)
class Origin:
    """How a NeMo config names a tokenizer: its `tokenizer` section, and the files that keys of it stand for."""

    settings: Mapping[str, Any] = field(default_factory=lambda: {"library": "huggingface"})
    files: Mapping[str, bytes] = field(default_factory=dict)


class Tokenizer:
    """Wraps a transformers tokenizer, the `source`. Nothing here changes its state after the start."""

    def __init__(
        self,
        source: Any,
        default_bos_id: int | None = None,
        *,
        origin: Origin | None = None,
        pieces_are_text: bool | None = None,
        adds_special_tokens: bool = True,
    ) -> None:
        self.source = source
        self.origin = origin or Origin()
        self.adds_special_tokens = adds_special_tokens  # when asked to; NeMo's tokenizers never do
        self._backend = source.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.longest_piece = max(map(len, vocabulary))
        self.bos_id: int | None = default_bos_id if source.bos_token_id is None else source.bos_token_id
        self.eos_id: int | None = source.eos_token_id
        roles = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
        self.named_special_ids = {getattr(source, f"{role}_token_id") for role in roles} - {None}
        added = self._backend.get_added_tokens_decoder()
        self._added_ids = {token.content: id for id, token in added.items()}
        self._special_ids = {id for id, token in added.items() if token.special}
        decoder = json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {}
        stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
        self._byte_level, self._byte_fallback = "ByteLevel" in stages, "ByteFallback" in stages
        # Added tokens are plain text, but the byte-level decoder takes a letter such as å in one for a single byte.
        self._literal_ids = {
            id
            for text, id in self._added_ids.items()
            if self._byte_level and not text.isascii() and self._backend.model.token_to_id(text) is None
        }
        self.pieces_are_text = type(source).__name__ == "GPT2Tokenizer" if pieces_are_text is None else pieces_are_text
        self.token_bytes = cache(self._token_bytes)
        word = self.encode("a")
        # SentencePiece puts a space before a text's first word, and decoding takes it away.
        self.adds_leading_space = b"".join(map(self.token_bytes, word)) == b" a" and self.decode(word) == "a"

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        add_special_tokens &= self.adds_special_tokens
        # Only the batch call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def split(self, text: str, add_special_tokens: bool) -> list[str]:
        """The text, cut into one part for each token. A character split between tokens goes to the last."""
        add_special_tokens &= self.adds_special_tokens
        spans = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets
        ends = (min(end, after) if after < last else end for (_, end), (after, last) in pairwise(spans))
        return [text[start:end] for start, end in pairwise([*accumulate(ends, max, initial=0), len(text)])]

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        """The text of a whole sequence."""
        if self._literal_ids and not self._literal_ids.isdisjoint(ids):
            return b"".join(map(self.visible_bytes if special_tokens else self.token_bytes, ids)).decode(
                errors="replace"
            )
        return str(self._backend.decode(ids, skip_special_tokens=not special_tokens))

    def spelling(self, id: int) -> str:
        """A token as the vocabulary writes it."""
        return self._backend.id_to_token(id) or ""

    def visible_bytes(self, id: int) -> bytes:
        """As `token_bytes`, but a special token is written out."""
        return self.spelling(id).encode() if id in self._special_ids else self.token_bytes(id)

    def special_id(self, spelling: str) -> int | None:
        id: int | None = self._backend.token_to_id(spelling)
        return id if id in self._special_ids else None

    def added_id(self, spelling: str) -> int | None:
        """Of a token that is always kept whole, special or not."""
        return self._added_ids.get(spelling)

    def special_ids_in(self, texts: Iterable[str]) -> set[int]:
        """The special tokens that these texts spell out."""
        text = "\0".join(texts)
        return {id for it, id in self._added_ids.items() if it in text and id in self._special_ids} if text else set()

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def piece(self, id: int) -> str:
        """A token as NeMo shows it: the vocabulary's spelling, but for GPT-2's tokenizer its own text."""
        return self.decode([id], special_tokens=True) if self.pieces_are_text else self.spelling(id)

    def _token_bytes(self, id: int) -> bytes:
        """What a token adds to the text before it."""
        piece = self._backend.id_to_token(id)
        if piece is None or id in self._special_ids:
            return b""
        if id in self._literal_ids:
            return str(piece).encode()
        if self._byte_level and all(character in BYTE_ALPHABET for character in piece):
            return bytes(BYTE_ALPHABET[character] for character in piece)
        if self._byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoding drops a leading space at the start of a text, so decode the token in second place.
        return self.decode([id, id])[len(self.decode([id])) :].encode()

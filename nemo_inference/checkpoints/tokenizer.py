"""Text to ids and back, safe to share between threads."""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    """Wraps a transformers tokenizer. It calls the Rust back end, because the wrapper changes its
    own state on every call."""

    def __init__(self, source: Any) -> None:
        self._backend = source.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.longest_piece = max(map(len, vocabulary))
        self.bos_id: int | None = source.bos_token_id
        self.eos_id: int | None = source.eos_token_id
        roles = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
        self.named_special_ids = {getattr(source, f"{role}_token_id") for role in roles} - {None}
        self._special_ids = {id for id, token in self._backend.get_added_tokens_decoder().items() if token.special}
        decoder = json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {}
        stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
        self._byte_level, self._byte_fallback = "ByteLevel" in stages, "ByteFallback" in stages
        self._pieces_are_text = type(source).__name__ == "GPT2Tokenizer"
        self.token_bytes = cache(self._token_bytes)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Only the batch call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a whole sequence, without special tokens."""
        return str(self._backend.decode(ids))

    def piece(self, id: int) -> str:
        """A token as NeMo shows it: the vocabulary's spelling, but for GPT-2's tokenizer its own text."""
        if self._pieces_are_text:
            return str(self._backend.decode([id], skip_special_tokens=False))
        return self._backend.id_to_token(id) or ""

    def _token_bytes(self, id: int) -> bytes:
        """What a token adds to the text before it."""
        piece = self._backend.id_to_token(id)
        if piece is None or id in self._special_ids:
            return b""
        if self._byte_level and all(character in _BYTE_ALPHABET for character in piece):
            return bytes(_BYTE_ALPHABET[character] for character in piece)
        if self._byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoding drops a leading space at the start of a text, so decode the token in second place.
        return self.decode([id, id])[len(self.decode([id])) :].encode()

"""A SentencePiece model, encoded and decoded by its own library.

Chat templates, grammars and `convert` need it in transformers' form too, which is built here.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2, sentencepiece_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nemo_inference.storage.files import Span, explained
from nemo_inference.tokenization.tokenizer import Origin, Tokenizer

VOCABULARY_MIB = 256
_SPACE = "▁"
_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece


class SentencePieceTokenizer(Tokenizer):
    """`named` and `additional` are NeMo's special tokens, the first by role, such as "eos_token".

    A text may spell them out, and those that the model lacks get the next ids.
    """

    def __init__(self, file: Span, named: Mapping[str, str] | None = None, additional: Sequence[str] = ()) -> None:
        data, named = file.read(VOCABULARY_MIB), dict(named or {})
        specials = list(dict.fromkeys([*named.values(), *additional]))
        with explained(f"{file.name} is not a SentencePiece model"):
            self._processor = SentencePieceProcessor()
            self._processor.LoadFromSerializedProto(data)
            proto = sentencepiece_model_pb2.ModelProto.FromString(data)
            if specials:
                _append_pieces(proto, specials)
                self._processor.LoadFromSerializedProto(proto.SerializeToString())
            source = _for_transformers(proto, self._processor, named)
        self._spelled = re.compile(f"({'|'.join(map(re.escape, specials))})") if specials else None
        settings: dict[str, Any] = {"library": "sentencepiece", "type": None, "sentencepiece_legacy": bool(specials)}
        settings |= {"special_tokens": named} if named else {}
        settings |= {"additional_special_tokens": list(additional)} if additional else {}
        super().__init__(source, origin=Origin(settings, {"model": data}), adds_special_tokens=False)
        self.named_special_ids = set()  # NeMo's offsets count the characters of <s>

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return [id for _, ids, _ in self._runs(text) for id in ids]

    def split(self, text: str, add_special_tokens: bool) -> list[str]:
        parts: list[str] = []
        dropped = ""  # goes to the next token, or at the end to the last
        for run, ids, is_special in self._runs(text):
            cut = [run] if is_special or not ids else self._split_plain(run)
            spare = len(cut) - len(ids)
            dropped += "".join(cut[:spare])
            if ids:
                parts += [dropped + cut[spare], *cut[spare + 1 :]]
                dropped = ""
        return [*parts[:-1], parts[-1] + dropped] if parts else []

    def _runs(self, text: str) -> Iterator[tuple[str, list[int], bool]]:
        """Plain text and special tokens in turn, each with its ids."""
        runs = self._spelled.split(text) if self._spelled else [text]
        for number, run in enumerate(runs):
            ids = [self._processor.piece_to_id(run)] if number % 2 else list(self._processor.encode(run))
            # NeMo drops a lone space after a special token, but only if another special token follows the text.
            is_between = number % 2 == 0 and 0 < number < len(runs) - 1
            yield run, ids[is_between and ids[:1] == [self._processor.piece_to_id(_SPACE)] :], bool(number % 2)

    def _split_plain(self, text: str) -> list[str]:
        pieces = sentencepiece_pb2.SentencePieceText.FromString(
            self._processor.encode(text, out_type="serialized_proto")
        ).pieces
        # Spaces that the model drops go to the token after them, or at the end to the last.
        data, ends = text.encode(), [piece.end for piece in pieces[:-1]]
        return [data[start:end].decode() for start, end in zip([0, *ends], [*ends, None], strict=True)][: len(pieces)]

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        if special_tokens and not self._special_ids.isdisjoint(ids):
            return super().decode(ids, special_tokens)
        return str(self._processor.decode(list(ids)))

    def _token_bytes(self, id: int) -> bytes:
        if self._processor.is_unknown(id) or self._processor.is_control(id):
            return self.decode([id]).encode()
        piece = self.spelling(id)
        return bytes.fromhex(piece[3:-1]) if self._processor.is_byte(id) else piece.replace(_SPACE, " ").encode()


def merges(ranked: Sequence[str]) -> list[tuple[str, str]]:
    """Every way to make each piece from two others, for pieces in the order in which they are made."""
    known = set(ranked)
    cuts = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in known and right in known]


def for_transformers(backend: Any, specials: Sequence[str], roles: Mapping[str, int | None]) -> Any:
    """`roles` gives the ids of "bos", "eos" and the like."""
    backend.add_special_tokens([tokenizers.AddedToken(token, special=True, normalized=False) for token in specials])
    named = {f"{role}_token": backend.id_to_token(id) for role, id in roles.items() if id is not None and id >= 0}
    return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **named)


def _append_pieces(proto: Any, specials: Sequence[str]) -> None:
    """NeMo takes the unknown piece for a new one too, so that piece uses up an id if new ones follow it."""
    kinds = {piece.piece: piece.type for piece in proto.pieces}
    new = [token for token in specials if kinds.get(token, _Piece.UNKNOWN) == _Piece.UNKNOWN]
    if new and new[-1] in kinds:
        new.pop()
    for token in new:
        proto.pieces.add(piece=f"<unused_{len(proto.pieces)}>" if token in kinds else token, type=_Piece.CONTROL)


def _for_transformers(proto: Any, processor: Any, named: Mapping[str, str]) -> Any:
    backend = tokenizers.Tokenizer(_model(proto, processor.unk_id()))
    backend.normalizer = _normalizer(proto.normalizer_spec)
    whole = sorted((it.piece for it in proto.pieces if it.type == _Piece.USER_DEFINED), key=len, reverse=True)
    specials = [piece.piece for piece in proto.pieces if piece.type in (_Piece.CONTROL, _Piece.UNKNOWN)]
    # A user-defined piece stands alone. Text that spells a control piece is cut, so that it stays text.
    cuts = [*map(re.escape, whole), *(f"{re.escape(it[0])}(?={re.escape(it[1:])})" for it in specials)]
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("|".join(cuts)), "isolated")
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * proto.normalizer_spec.add_dummy_prefix)
    roles = {"bos": processor.bos_id(), "eos": processor.eos_id(), "unk": processor.unk_id(), "pad": processor.pad_id()}
    roles |= {role: processor.piece_to_id(named[key]) for role in roles if (key := f"{role}_token") in named}
    return for_transformers(backend, specials, roles)


def _model(proto: Any, unknown: int) -> Any:
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram([(piece.piece, piece.score) for piece in proto.pieces], unknown, trainer.byte_fallback)
    ordinary = sorted((piece for piece in proto.pieces if piece.type == _Piece.NORMAL), key=lambda piece: -piece.score)
    return models.BPE(
        {piece.piece: id for id, piece in enumerate(proto.pieces)},
        merges([piece.piece for piece in ordinary]),
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=True,  # for user-defined pieces, which no merge makes
    )


def _normalizer(spec: Any) -> Any:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])

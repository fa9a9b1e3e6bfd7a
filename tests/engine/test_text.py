import random

import pytest

from nemo_inference.checkpoints.tokenizer import Tokenizer
from nemo_inference.engine.text import EndStrings, TextStream
from tests.support.models import WORDS, byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request):
    return Tokenizer(request.param())


def random_text(rng):
    return "".join(rng.choices([*WORDS, " ", " ", "  ", "\n", "🦊", "é", "\ufffd", "\0"], k=30))


def test_streamed_pieces_are_the_text_that_follows_the_prompt(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        text = " " + random_text(rng)
        prompt, stream = tokenizer.encode("the"), TextStream(tokenizer.token_bytes)
        new = tokenizer.encode("the" + text)[len(prompt) :]
        assert "".join(stream.add([token], final=False) for token in new) == text


def test_random_tokens_give_the_same_text_in_pieces_and_whole(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        tokens, stream = rng.choices(range(tokenizer.size), k=20), TextStream(tokenizer.token_bytes)
        pieces = [stream.add([token], final=n == 19) for n, token in enumerate(tokens)]
        assert "".join(pieces) == TextStream(tokenizer.token_bytes).add(tokens, final=True)


def test_end_strings_agree_with_decoding_the_whole_text_after_each_token(tokenizer):
    rng, matches = random.Random(0), 0
    for _ in range(200):
        text = "the " + random_text(rng).replace("\ufffd", "")
        starts = [rng.randrange(len(text)) for _ in range(3)]
        strings, tokens = [text[start : start + rng.randint(1, 9)] for start in starts], tokenizer.encode(text)
        tokens.insert(2, tokenizer.bos_id)  # decoding drops it
        ends = EndStrings(tokenizer.token_bytes, (), strings)
        for count in range(3, len(tokens) + 1):
            expected = tokenizer.decode(tokens[:count]).endswith(tuple(strings))
            assert ends(tokens[:count]) == expected
            matches += expected
    assert matches > 200

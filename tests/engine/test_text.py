import codecs
import random
from itertools import accumulate

import pytest

from nemo_inference.engine.text import EndStrings, TextRules, TextStream
from nemo_inference.tokenization.tokenizer import Tokenizer
from tests.support.models import WORDS, byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request):
    return Tokenizer(request.param())


def random_text(rng):
    return "".join(rng.choices([*WORDS, " ", " ", "  ", "\n", "🦊", "é", "\ufffd", "\0"], k=30))


def parts_of(rules, tokens):
    """Each token's part, up to the token that stops the text."""
    stream, engine, parts = TextStream(rules), TextStream(rules), []
    for count, token in enumerate(tokens, 1):
        final = engine.has_stopped(tokens[:count]) or count == len(tokens)
        parts += stream.add(token, final)
        if final:
            assert len(parts) == count
            return parts


def test_the_parts_are_the_text_that_follows_the_prompt(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        text = " " + random_text(rng)
        new = tokenizer.encode("the" + text)[len(tokenizer.encode("the")) :]
        assert "".join(parts_of(TextRules(tokenizer.token_bytes), new)) == text


def test_a_text_of_its_own_starts_as_the_tokenizer_decodes_it(tokenizer):
    rng, rules = random.Random(0), TextRules(tokenizer.token_bytes, drops_leading_space=tokenizer.adds_leading_space)
    for _ in range(200):
        tokens = tokenizer.encode(random_text(rng))
        assert "".join(parts_of(rules, tokens)) == tokenizer.decode(tokens)


def test_text_ends_before_the_first_stop_string_wherever_that_lies(tokenizer):
    rng, stopped = random.Random(0), 0
    for _ in range(1000):
        tokens = tokenizer.encode(random_text(rng)) if rng.random() < 0.5 else rng.choices(range(tokenizer.size), k=30)
        data = [b"".join(map(tokenizer.token_bytes, tokens[:count])) for count in range(len(tokens) + 1)]
        texts = [*(codecs.utf_8_decode(d, "replace", False)[0] for d in data[:-1]), data[-1].decode(errors="replace")]
        whole, least = texts[-1], rng.choice([0, 0, 7])
        starts = [rng.randrange(len(whole)) for _ in range(rng.randint(1, 3))]
        stops = [whole[start : start + rng.randint(1, 12)] + rng.choice(["", "\1"]) for start in starts]
        expected = len(tokens), whole
        for count in range(least + 1, len(texts)):
            text, old = texts[count], len(texts[count - 1])
            found = [
                at for stop in stops for at in range(len(text)) if text.startswith(stop, at) and at + len(stop) > old
            ]
            if found:
                expected, stopped = (count, text[: min(found)]), stopped + 1
                break
        parts = parts_of(TextRules(tokenizer.token_bytes, stops, least), tokens)
        assert (len(parts), "".join(parts)) == expected
    assert 300 < stopped < 900


def test_each_token_is_read_once_and_little_is_held_however_long_the_text():
    reads = []
    stream = TextStream(TextRules(lambda id: reads.append(id) or b"a\xff"[id : id + 1], ["a" * 9 + "b"]))
    tokens = [0] * 5000 + [1] * 5000
    settled = accumulate(len(stream.add(token, final=False)) for token in tokens)
    assert max(count - done for count, done in enumerate(settled, 1)) == 9
    assert reads == tokens


@pytest.mark.parametrize("special", [False, True])
def test_a_prompt_splits_into_one_part_for_each_token(tokenizer, special):
    rng = random.Random(0)
    for _ in range(200):
        text = random_text(rng) + rng.choice(["", "</s>", "</s> the"])
        ids, parts = tokenizer.encode(text, special), tokenizer.split(text, special)
        assert (len(parts), "".join(parts)) == (len(ids), text)
        words = [(part, tokenizer.token_bytes(id)) for id, part in zip(ids, parts, strict=True)]
        assert all(part.strip() == data.decode().strip() for part, data in words if data.strip().isalpha())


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

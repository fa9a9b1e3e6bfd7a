import random

from nemo_inference.engine.ngram import NgramProposer


def test_a_longer_match_earns_more_guesses_and_beats_a_later_one():
    text = list(range(100, 140))
    assert NgramProposer().guess([*text, 7, *text[:2]], 99) == []
    assert NgramProposer().guess([*text, 7, *text[:3]], 99) == text[3:5]
    assert NgramProposer().guess([*text, *text[9:12], 7, *text[:12]], 99) == text[12:23]
    assert NgramProposer().guess([*text, 7, *text[:12]], 4) == text[12:16]


def test_a_loop_is_guessed_to_go_on():
    assert NgramProposer().guess([1, 2] * 7, 99) == ([1, 2] * 6)[:11]


def test_wrong_guesses_become_rare_and_right_ones_come_back():
    rng, proposer, tokens, guessed = random.Random(0), NgramProposer(), [0], []
    for _ in range(1000):
        guessed.append(bool(guess := proposer.guess(tokens, 99)))
        tokens.append(rng.choice([token for token in range(3) if [token] != guess[:1]]))
    assert 20 < sum(guessed) < 45
    for token in list(range(10, 30)) * 4:
        tokens.append(token)
        guess = proposer.guess(tokens, 99)
    assert guess == list(range(10, 21))

import random

from nemo_inference.engine.ngram import NgramProposer


def test_a_longer_match_earns_more_draft_tokens_and_beats_a_later_one():
    text = list(range(100, 140))
    assert NgramProposer().propose([*text, 7, *text[:2]], 99) == []
    assert NgramProposer().propose([*text, 7, *text[:3]], 99) == text[3:5]
    assert NgramProposer().propose([*text, *text[9:12], 7, *text[:12]], 99) == text[12:23]
    assert NgramProposer().propose([*text, 7, *text[:12]], 4) == text[12:16]


def test_a_loop_is_predicted_to_go_on():
    assert NgramProposer().propose([1, 2] * 7, 99) == ([1, 2] * 6)[:11]


def test_wrong_drafts_become_rare_and_right_ones_come_back():
    rng, proposer, tokens, proposed = random.Random(0), NgramProposer(), [0], []
    for _ in range(1000):
        proposed.append(bool(draft := proposer.propose(tokens, 99)))
        tokens.append(rng.choice([token for token in range(3) if [token] != draft[:1]]))
    assert 20 < sum(proposed) < 45
    for token in list(range(10, 30)) * 4:
        tokens.append(token)
        draft = proposer.propose(tokens, 99)
    assert draft == list(range(10, 21))

import random
from collections import Counter

import pytest

from nemo_inference.history import TokenHistory


class CountedList(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += len(part := super().__getitem__(index))
        return part


@pytest.mark.parametrize("seed", range(5))
def test_a_history_follows_its_sequence_through_rejected_drafts_and_reads_only_new_tokens(seed):
    rng, history = random.Random(seed), TokenHistory()
    known = list(prompt := rng.choices(range(20), k=15))
    for _ in range(100):
        drafts = rng.choices(range(60), k=rng.choice([0, 0, 1, 5]))
        for count in range(len(drafts) + 1):
            history.update(prompt, tokens := CountedList(known + drafts[:count]))
            assert tokens.reads <= 1
            assert sorted(history.ids()) == sorted(set(tokens))
            assert dict(zip(*history.output_counts(), strict=True)) == Counter(tokens[len(prompt) :])
        if rng.random() < 0.9:  # otherwise the step is retried
            known += [*drafts[: rng.randint(0, len(drafts))], rng.randrange(60)]

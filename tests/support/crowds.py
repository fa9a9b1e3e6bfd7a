"""Batch invariance, as a check on any server."""

import random

from tests.support.servers import together


def varied_requests(count, longest_prompt, most_tokens):
    rng = random.Random(count)
    return [
        {
            "sentences": [[rng.randrange(3, 300) for _ in range(rng.randint(1, rng.choice([12, longest_prompt])))]],
            "tokens_to_generate": rng.randint(most_tokens // 4, most_tokens),
            "min_tokens_to_generate": rng.choice([0, most_tokens]),
            "greedy": rng.random() < 0.25,
            "temperature": rng.choice([0.5, 1, 1.7]),
            "top_k": rng.choice([0, 5, 40]),
            "top_p": rng.choice([0.6, 0.95, 1]),
            "repetition_penalty": rng.choice([1, 1.3]),
            "compute_logprob": rng.random() < 0.8,
            "add_BOS": rng.random() < 0.5,
            "random_seed": rng.randrange(3),
        }
        for _ in range(count)
    ]


def replies_alone(server, requests):
    return [server.ok("PUT", "/generate", body).data for body in requests]


def replies_together(server, requests):
    return together(lambda body: server.ok("PUT", "/generate", body).data, requests)

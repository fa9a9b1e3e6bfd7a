"""Teaches a small model to write digits, by policy gradient: rollouts from `Generator`, and training steps in torch.

    python examples/policy_gradient.py [--seed 0] [--steps 8] [--compare]

Two runs with one seed print the same rewards and the same checksum.
"""

import argparse
import hashlib
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_inference import Generator

PROMPTS = ["The answer is", "It happened in", "The price was", "We counted about"]  # three tokens each
GROUP = 8  # rollouts of each prompt
NEW_TOKENS = 8
TRAINED_LAYERS = 2  # the last ones, which keeps a step to a few seconds on a CPU


def rollouts(generator, prompts, seed):
    options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    results = generator.generate(prompts, seed=seed, **options)
    logprobs = [result["choices"][0]["logprobs"]["token_logprobs"] for result in results]
    return torch.tensor([result["token_ids"] for result in results]), torch.tensor(logprobs)


def rewards_of(tokens, tokenizer):
    """The share of a rollout's tokens that are digits."""
    return torch.tensor([[tokenizer.decode(id).isdigit() for id in row] for row in tokens.tolist()]).float().mean(1)


def train(policy, optimizer, prompts, tokens, rewards):
    """One step of REINFORCE, with each prompt's mean reward as the baseline. Returns the old log-probabilities."""
    groups = rewards.view(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)
    logits = policy(torch.cat([prompts, tokens[:, :-1]], 1), logits_to_keep=NEW_TOKENS, use_cache=False).logits
    logprobs = -torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
    optimizer.zero_grad()
    (-advantages * logprobs.view_as(tokens)).mean().backward()
    optimizer.step()
    return logprobs.detach().view_as(tokens)


def time_transformers(policy, prompts):
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    started = time.perf_counter()
    policy.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    return time.perf_counter() - started


def main(arguments):
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    policy = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).requires_grad_(False)
    policy.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), lr=arguments.learning_rate)
    prompts = torch.tensor(tokenizer(PROMPTS).input_ids).repeat_interleave(GROUP, 0)
    threads = torch.get_num_threads()

    with Generator(arguments.model, dtype="float32") as generator:
        torch.set_num_threads(threads)  # the CPU kernels set it to 1
        for step in range(arguments.steps):
            started = time.perf_counter()
            tokens, sampled = rollouts(generator, prompts, arguments.seed * arguments.steps + step)
            times = f"rollouts {time.perf_counter() - started:.2f} s"
            if arguments.compare:
                times += f", by transformers {time_transformers(policy, prompts):.2f} s"
            rewards = rewards_of(tokens, tokenizer)
            gap = (train(policy, optimizer, prompts, tokens, rewards) - sampled).abs().max()
            version = generator.update_weights(trained)
            print(
                f"step {version}: reward {rewards.mean():.3f}, log-probabilities within {gap:.0e} of torch's; {times}"
            )

    checksum = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in trained.values()))
    print("a last rollout:", repr(PROMPTS[0] + tokenizer.decode(tokens[0])))
    print("checksum of the trained weights:", checksum.hexdigest()[:16])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--compare", action="store_true", help="also time the same rollouts by transformers' generate")
    main(parser.parse_args())

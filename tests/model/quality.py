"""Perplexity, and KL divergence from a model in bfloat16, on the CPU kernels. `scripts/check_quality` runs this."""

import argparse
import gc
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.quantization import quantize
from nemo_inference.host import usable_cores
from nemo_inference.settings import Quantize
from tests.support.backends import fastest_cpu_kernels
from tests.support.shapes import all_logits, build

PASSAGE = 512  # tokens, each read with no context before it


def passages(tokenizer, text, count):
    """Spread evenly over the text."""
    ids = tokenizer.encode(text)
    if len(ids) < count * PASSAGE:
        raise SystemExit(f"the text has {len(ids)} tokens, and {count} passages need {count * PASSAGE}")
    return [ids[start : start + PASSAGE] for start in range(0, len(ids), len(ids) // count)[:count]]


def logprobs(checkpoint, prompts):
    """Of each passage's tokens after its first."""
    gc.collect()  # the model before
    model = build(fastest_cpu_kernels(torch.bfloat16, usable_cores()), checkpoint)
    for prompt in prompts:
        yield all_logits(model, [prompt])[0][:-1].log_softmax(1)


def scores(ours, reference, prompt):
    """For each token: its loss, the divergence, and whether the likeliest token is the same."""
    divergence = (reference.exp() * (reference - ours)).sum(1)
    return torch.stack([-ours[range(len(ours)), prompt[1:]], divergence, ours.argmax(1) == reference.argmax(1)])


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(prog="scripts/check_quality", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("others", nargs="*", default=["int8", "fp8", "int4"], help="values of --quantize, or paths")
    parser.add_argument("--text", type=Path, help="by default, the language reference that comes with Python")
    parser.add_argument("--passages", type=int, default=4, help=f"of {PASSAGE} tokens each")
    options = parser.parse_args()
    torch.set_num_threads(1)
    source = open_checkpoint(options.model)
    text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))
    prompts, start = passages(source.tokenizer, text, options.passages), time.monotonic()
    references, losses = list(logprobs(source, prompts)), None
    print(f"{'perplexity':>10}{'change':>18}{'KL':>9}{'same top':>10}{'seconds':>9}")
    for name in "bfloat16", *options.others:
        if losses is None:
            results = references
        elif name in list(Quantize):
            results = logprobs(quantize(source, Quantize(name), threads=usable_cores()), prompts)
        else:
            results = logprobs(open_checkpoint(name), prompts)
        loss, divergence, same = torch.cat([scores(*it) for it in zip(results, references, prompts, strict=True)], 1)
        losses = loss if losses is None else losses
        change = f"{(loss - losses).mean().expm1():+.2%} ± {(loss - losses).std() / len(loss) ** 0.5:.2%}"
        figures = f"{loss.mean().exp():10.3f}{change:>18}{divergence.mean():9.4f}{same.mean():10.1%}"
        print(f"{figures}{-start + (start := time.monotonic()):9.0f}  {name}", flush=True)


if __name__ == "__main__":
    main()

"""SmolVLM beside transformers, on a server of its own. Run by scripts/check_images, because it takes minutes."""

import time
from collections import defaultdict
from enum import StrEnum
from itertools import pairwise
from statistics import median

import torch
import typer
from PIL import Image, ImageDraw

from tests.support.images import SMOLVLM, Reference, assert_answers_as, user
from tests.support.servers import command, together

COLOURS = ["red", "green", "blue", "orange", "purple", "black", "yellow", "brown"]
QUESTION = "Describe this image in detail."

app = typer.Typer(add_completion=False)


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def drawing(number, size=(640, 480)):
    draw = ImageDraw.Draw(image := Image.new("RGB", size, "white"))
    (draw.rectangle if number // 8 % 2 else draw.ellipse)((20, 20, 0.4 * size[0], size[1] - 20), COLOURS[number % 8])
    draw.text((0.5 * size[0], 0.2 * size[1]), str(100 + number), "black", font_size=0.3 * size[1])
    return image


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@app.command()
def tokens():
    """Check that float32 greedy tokens are transformers'."""
    reference = Reference(SMOLVLM)
    with command(SMOLVLM, "--dtype", "float32") as server:
        for parts, detail in [
            ([drawing(0), QUESTION], "low"),
            (["Here is one", drawing(1), "and another", drawing(10), "How do they differ?"], "low"),
            ([drawing(2, (1200, 280)), "What number is written here?"], "high"),
        ]:
            print("equal:", assert_answers_as(reference, server, *parts, detail=detail, count=32, tolerance=1e-3))


@app.command()
def rate(callers: int = 16, tokens: int = 64, rounds: int = 3, dtype: Precision = Precision.FLOAT32):
    """Time callers with one tile each, in turn with two of them through transformers. Both run in `dtype`."""

    def ours(numbers, count=tokens):
        def ask(number):
            message = user(drawing(number), QUESTION, detail="low")
            return server.chat(message, max_tokens=count, min_tokens=count, temperature=0)

        return timed(lambda: together(ask, numbers)) / len(numbers)

    def theirs(numbers, count=tokens):
        def ask(number):
            reference.greedy(reference.inputs(drawing(number), QUESTION, detail="low"), count, min_new_tokens=count)

        return timed(lambda: list(map(ask, numbers))) / len(numbers)

    reference, seconds = Reference(SMOLVLM, getattr(torch, dtype)), defaultdict(list)
    with command(SMOLVLM, "--dtype", dtype, "--no-prefix-cache") as server:
        ours([-1], 2), theirs([-1], 2)
        for first in range(0, rounds * (callers + 4), callers + 4):
            numbers = range(first, first + callers + 4)
            seconds["transformers, one at a time"].append(theirs(numbers[:2]))
            seconds[f"ours, {callers} callers"].append(ours(numbers[:callers]))
            seconds["ours, the same images again"].append(ours(numbers[:callers]))
            seconds["ours, new images and one token"].append(ours(numbers[callers:], 1))
    print(f"Seconds for each answer of {tokens} tokens in {dtype}, and times transformers' rate")
    for name, times in seconds.items():
        gains = [base / time for base, time in zip(next(iter(seconds.values())), times, strict=True)]
        print(f"  {name:34} {median(times):6.2f} {median(gains):6.1f} ({min(gains):.1f}-{max(gains):.1f})")


@app.command()
def streams():
    """Time a stream's events alone, and while a phone's photograph is encoded for someone else."""

    def gaps(count):
        body = {"prompt": "Once", "max_tokens": count, "ignore_eos": True, "stream": True}
        times = [time.perf_counter() for _ in server.send("POST", "/v1/completions", body).getresponse()][::2]
        ordered = sorted(1000 * (after - before) for before, after in pairwise(times))
        return f"median {ordered[len(ordered) // 2]:.0f} ms, longest {ordered[-1]:.0f} ms"

    with command(SMOLVLM, "--no-speculation") as server:
        print("alone:", gaps(200))
        other = server.send("POST", "/v1/chat/completions", {"messages": [user(drawing(0, (4032, 3024)))]})
        print("beside an image of 13 tiles:", gaps(200))
        other.close()


if __name__ == "__main__":
    app()

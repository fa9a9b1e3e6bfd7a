"""Sorts a model's attention layers into cache groups, each with one window and a block table of its own.

A block holds the keys and values of one group's layers. The groups have about as many layers each, so that any block
of the one pool can serve any of them, and those that a sliding window gives back are of use to all.
"""

from collections import Counter
from typing import NamedTuple

from nemo_inference.architecture import Architecture

_MOST_GROUPS = 8  # each lengthens the block table that a step carries


class CacheGroups(NamedTuple):
    windows: tuple[int, ...]  # of each group; 0 is none
    of_layer: dict[int, int]


def cache_groups(shape: Architecture) -> CacheGroups:
    """The same for a model and for its shards."""
    attentions = {index: layer.attention for index, layer in enumerate(shape.layers) if layer.attention}
    windows = {index: it.window * (it.window < shape.context_length) for index, it in attentions.items()}
    if not (counts := Counter(windows.values())):
        return CacheGroups((0,), {})

    def groups(size: int) -> dict[int, int]:
        return {window: -(-count // size) for window, count in sorted(counts.items())}

    most = max(_MOST_GROUPS, len(counts))
    sizes = [size for size in range(max(counts.values()), 0, -1) if sum(groups(size).values()) <= most]
    chosen = groups(min(sizes, key=lambda size: size * sum(groups(size).values())))
    ordered, seen, of_layer = [window for window, count in chosen.items() for _ in range(count)], Counter[int](), {}
    for index, window in windows.items():  # in turn, so that each pipeline stage has some of each group
        of_layer[index] = ordered.index(window) + seen[window] % chosen[window]
        seen[window] += 1
    return CacheGroups(tuple(ordered), of_layer)

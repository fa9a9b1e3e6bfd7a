"""What a server says of its engine in `/stats`, and `bench` reads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Description:
    kernels: str
    device: str
    dtype: str
    quantize: str
    prefix_cache: bool
    speculation: bool
    threads: int  # of each rank
    ranks: int
    machine: str | None  # `host.machine_id`, if every rank is on that one
    vocab_size: int
    layer_weights: int  # that every token multiplies
    output_weights: int  # that a token multiplies only if its logits are needed
    weight_bytes: int  # of both
    attention_width: int  # a token's multiply-adds for each position that it sees
    window: int  # the most positions that it sees; 0 is all
    expert_bytes: int = 0  # of all the routed experts; `weight_bytes` has only one token's
    expert_share: float = 0  # of those bytes, which one token reads
    draft_model: str | None = None
    weight_format: str = ""  # the kind that most of a token's weights in the layers have, if they are quantised

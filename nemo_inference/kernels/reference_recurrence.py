"""The torch back end's recurrence op."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from nemo_inference.architecture import RecurrenceSpec
from nemo_inference.kernels.interface import Batch
from nemo_inference.kernels.ops import Recurrence
from nemo_inference.kernels.recurrent_weights import RecurrentWeights
from nemo_inference.step import NO_STATE, StateSlots


def recur(op: Recurrence, weights: RecurrentWeights, x: Tensor, batch: Batch, states: Tensor) -> Tensor:
    assert batch.states is not None
    spec, results = op.spec, []
    for (begin, end), numbers in zip(pairwise(batch.starts.tolist()), batch.states.tolist(), strict=True):
        slots, start = StateSlots(*numbers), int(batch.positions[begin])
        state = x.new_zeros(spec.state_values) if slots.source == NO_STATE else states[slots.source]
        cut = begin if slots.snapshot == NO_STATE else begin + slots.snapshot_at - start
        for tokens, slot in (x[begin:cut], slots.snapshot), (x[cut:end], slots.target):
            if len(tokens):
                result, state = _scan(spec, weights, tokens, state)
                results.append(result)
            if slot != NO_STATE:
                states[slot] = state
    result, gate = torch.cat(results), functional.silu(_parts(x, spec.columns)["gate"])
    if spec.kind == "mamba2":
        groups = (result.flatten(1) * gate).unflatten(1, (spec.num_groups, -1))
        return functional.rms_norm(groups, groups.shape[2:], eps=op.epsilon).flatten(1) * weights.norm
    return functional.rms_norm(result, [spec.head_size], weights.norm, op.epsilon).flatten(1) * gate


def _parts(x: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    return dict(zip(sizes, x.split(list(sizes.values()), dim=1), strict=True))


def _scan(spec: RecurrenceSpec, weights: RecurrentWeights, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Some tokens of one sequence. Gives [tokens, heads, head size], and the state after them."""
    parts, channels = _parts(x, spec.columns), weights.taps.shape[1]
    history, memory = state.tensor_split([(spec.conv_size - 1) * channels])
    inputs = torch.cat([history.view(-1, channels), torch.cat([parts[name] for name in spec.convolved], dim=1)])
    convolved = (inputs.unfold(0, spec.conv_size, 1) * weights.taps.T).sum(-1)
    parts |= _parts(
        functional.silu(convolved if weights.conv_bias is None else convolved + weights.conv_bias), spec.convolved
    )
    values, sharing = parts["value"].unflatten(1, (spec.num_heads, 1, -1)), spec.num_heads // spec.num_groups
    keys, queries = (
        parts[it].unflatten(1, (spec.num_groups, 1, -1)).repeat_interleave(sharing, 1) for it in ("key", "query")
    )
    dt = functional.softplus(parts["dt"] + weights.dt_bias)[..., None, None]
    decays, is_delta = (-weights.a_log.exp()[:, None, None] * dt).exp(), spec.kind == "gated_delta"
    if is_delta:
        keys, queries = (it * (it.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for it in (keys, queries))
        queries, dt = queries * spec.key_size**-0.5, parts["beta"].sigmoid()[..., None, None]
    memory, results = memory.view(spec.num_heads, spec.key_size, spec.head_size), []
    for key, query, value, rate, decay in zip(keys, queries, values, dt, decays, strict=True):
        memory = memory * decay
        memory = memory + key.mT * (rate * (value - key @ memory if is_delta else value))
        results.append(query @ memory if weights.skip is None else query @ memory + weights.skip[:, None, None] * value)
    return torch.stack(results)[:, :, 0], torch.cat([inputs[len(x) :].flatten(), memory.flatten()])

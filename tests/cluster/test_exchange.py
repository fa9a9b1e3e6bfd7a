"""What ranks send to each other. Threads stand in for them here."""

import random

import numpy as np
import pytest

from nemo_inference.cluster.links import SharedLink
from nemo_inference.cluster.shared import native_module
from nemo_inference.runner.batch import DeltaCodec, RowInputs
from tests.support.servers import together

native = native_module()


def new_link():
    return SharedLink(native.Ring(np.zeros(native.RING_BYTES, np.uint8)))


def contents(message):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in message.items()}


@pytest.mark.parametrize("seed", range(3))
def test_a_link_keeps_the_order_of_any_messages_and_never_makes_its_writer_wait(seed):
    rng, link = random.Random(seed), new_link()

    def array():
        rows, dtype = rng.choice([0, 1, 7, 1000, 400_000]), rng.choice([np.uint8, np.int32, np.float32, np.int64])
        return np.random.default_rng(rng.randrange(99)).integers(200, size=(rows, 3)).astype(dtype)

    messages = [{f"array {n}": array() for n in range(rng.randrange(3))} for _ in range(25)]
    assert sum(array.nbytes for message in messages for array in message.values()) > 2 * native.RING_BYTES
    for message in messages:
        link.send(message)
    assert [contents(link.receive()) for _ in messages] == list(map(contents, messages))
    link.flush()


def test_a_link_makes_no_python_objects_of_what_it_reads():
    link, index = new_link(), b'[["x", "|O", [1]]]'.ljust(24)
    link._write(np.array([24, 32]).view(np.uint8), np.frombuffer(index + bytes(8), np.uint8))
    with pytest.raises(ValueError, match="OBJECT"):
        link.receive()


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("shape", [(0, 4), (1, 7), (37, 4099)], ids=str)
def test_the_communicator_adds_in_rank_order_and_gathers_as_far_as_asked(size, shape):
    memory = np.zeros(size * native.RANK_BUFFER_BYTES, np.uint8)
    parts = np.random.default_rng(size).normal(size=(size, *shape)).astype(np.float32)
    whole = np.empty((shape[0], size * shape[1] - 2), np.float32)

    def take_part(rank):
        communicator = native.ShmCommunicator(memory, rank, size)
        communicator.all_reduce(total := parts[rank].copy())
        communicator.gather(parts[rank], None if rank else whole)
        return total.tobytes()

    assert together(take_part, range(size)) == [sum(parts[1:], parts[0]).tobytes()] * size
    assert np.array_equal(whole, np.concatenate(parts, axis=1)[:, :-2])


@pytest.mark.parametrize("seed", range(5))
def test_deltas_rebuild_every_step_through_growth_preemption_and_reused_ids(seed):
    rng, sender, receiver, blocks = random.Random(seed), DeltaCodec(), DeltaCodec(), {id: [] for id in range(5)}
    for _ in range(200):
        step = []
        for id in rng.sample(range(5), rng.randint(1, 5)):
            if rng.random() < 0.2:
                blocks[id] = blocks[id][: rng.randrange(3)]
            blocks[id] += rng.choices(range(4), k=rng.randrange(3))
            step.append(RowInputs(id, rng.randrange(99), 1, rng.choices(range(50), k=rng.randint(1, 4)), blocks[id]))
        assert receiver.decode(sender.encode(step)) == step


def test_a_decoding_row_s_delta_does_not_grow_with_its_length():
    codec, blocks = DeltaCodec(), list(range(1000))
    codec.encode([RowInputs(0, 0, 1, [1] * 31_990, blocks)])
    assert len(codec.encode([RowInputs(0, 31_990, 1, [1], blocks)])) == 9

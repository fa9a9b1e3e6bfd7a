import statistics
from itertools import pairwise

import pytest

from nemo_inference.bench.workloads import Workload, arrivals, make_requests, sized


def lengths(load):
    return [(len(request.prompt), request.tokens) for request in make_requests(load)]


def test_the_workloads_keep_the_sizes_that_published_figures_rest_on():
    assert [sized(workload).callers for workload in Workload] == [1, 32, 16, 1, 1, 1]
    assert lengths(sized(Workload.SINGLE)) == [(32, 128)] * 3
    assert lengths(sized(Workload.PREFIX)) == [(528, 32)] * 48
    assert lengths(sized(Workload.LONG, prompt_tokens=800)) == [(800, 16)] * 3
    mixed = lengths(sized(Workload.MIXED))
    assert (len(mixed), mixed[:3], [*map(sum, zip(*mixed, strict=True))]) == (
        64,
        [(114, 256), (123, 16), (82, 64)],
        [6683, 6464],
    )
    assert lengths(sized(Workload.MIXED, callers=320))[:64] == mixed != lengths(sized(Workload.MIXED, seed=1))
    assert sized(Workload.MIXED, callers=320).requests == 640


def test_half_keeps_the_first_half_of_the_callers_and_requests():
    halves = [sized(workload, half=True) for workload in (Workload.SINGLE, Workload.MIXED, Workload.PREFIX)]
    assert [(load.callers, load.requests) for load in halves] == [(1, 1), (16, 32), (8, 24)]
    assert lengths(halves[1]) == lengths(sized(Workload.MIXED))[:32]


@pytest.mark.parametrize("workload", [it for it in Workload if it != Workload.CHAT])
def test_prompts_begin_anew_in_each_run_unless_they_are_to_be_reused(workload):
    load = sized(workload)
    first, second = ({tuple(request.prompt[:9]) for request in make_requests(load)} for _ in range(2))
    assert first.isdisjoint(second)
    assert len(first) == (1 if workload == Workload.PREFIX else load.requests)
    assert make_requests(load, reuse_prompts=True) == make_requests(load, reuse_prompts=True)


def test_arrivals_are_seeded_and_their_gaps_exponential():
    times = arrivals(5000, 4, 0)
    gaps = [after - before for before, after in pairwise(times)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)
    assert times == arrivals(5000, 4, 0) != arrivals(5000, 4, 1)

"""The route op on every back end: ties, values that are not finite, and experts on other ranks."""

import math

import pytest
import torch

from nemo_inference.architecture import ExpertsSpec, RouterSpec
from nemo_inference.errors import StartupError
from nemo_inference.kernels.ops import Program, Route
from nemo_inference.kernels.reference import TorchKernels
from tests.support.backends import ON_TRITON, fastest_cpu_kernels, triton_kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
GROUPED = RouterSpec(2, "sigmoid", groups=3, top_groups=1)


@pytest.fixture(params=["torch", "cpu", *ON_TRITON])
def route(request):
    makers = {"torch": lambda dtype: TorchKernels(dtype, torch.device("cpu")), "cpu": fastest_cpu_kernels}
    kernels = makers.get(request.param, triton_kernels)(torch.float32)

    def route(spec, logits, local=range(6)):
        program = kernels.compile(Program((Route("logits", "routes", spec, local),), "logits", "routes"), None, None)
        numbers, weights = program(torch.tensor([logits], dtype=torch.float32, device=kernels.device), None)[0].chunk(2)
        return numbers.tolist(), weights.tolist()

    return route


def test_ties_go_to_the_lower_index(route):
    assert route(RouterSpec(3), [0, 1, 0, 1, 0, 0])[0] == [1, 3, 0]
    assert route(GROUPED, [0, 0, 1, 1, 1, 1]) == ([2, 3], [0.5, 0.5])


def test_the_best_expert_is_passed_over_if_its_group_is_not_among_the_best(route):
    assert route(GROUPED, [9, -9, 0, 0, 1, 2])[0] == [5, 4]


def test_an_expert_on_another_rank_keeps_its_share_of_the_weight(route):
    assert route(RouterSpec(2), [1, 0, 0, 0, 1, 0], range(3, 6)) == ([-1, 1], [0.5, 0.5])


@pytest.mark.parametrize("spec", [RouterSpec(2), GROUPED], ids=["softmax", "grouped"])
def test_logits_that_are_nan_give_two_real_experts_and_weights_that_are_nan(route, spec):
    numbers, weights = route(spec, [math.nan] * 6)
    assert len(set(numbers) & set(range(6))) == 2
    assert all(map(math.isnan, weights))


@pytest.mark.parametrize(
    "router", [RouterSpec(0), RouterSpec(7), RouterSpec(3, groups=3), RouterSpec(1, groups=4), RouterSpec(1, groups=6)]
)
def test_a_router_that_cannot_choose_is_refused(router):
    with pytest.raises(StartupError, match="6 experts"):
        ExpertsSpec(6, router)

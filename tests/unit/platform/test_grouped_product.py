"""Each platform's grouped product against a loop over the experts. torch runs CUDA's here, and a double Ascend's."""

import pytest
import torch
from support.operators import Operators
from vendor_doubles import npu_operators

from mm_rl.platform.ascend import AscendPlatform
from mm_rl.platform.cuda import CUDA_KERNELS
from mm_rl.platform.detect import platform_name
from mm_rl.platform.grouped import PORTABLE_GROUPED, grouped_linear
from mm_rl.platform.kernels import Kernels, KernelSizes, kernel_faults

pytestmark = pytest.mark.skipif(platform_name() != "cpu", reason="the doubles stand in for a device")
KERNELS = {"portable": PORTABLE_GROUPED, "cuda": CUDA_KERNELS.experts, "ascend": AscendPlatform.kernels.experts}
COUNTS = {
    "uneven": [5, 0, 1, 19, 0, 3],
    "one expert has all": [0, 0, 23, 0],
    "the most tiles": [5, 5, 5, 1],
    "fewer rows than experts": [0, 1, 0, 0, 1, 0, 0, 0],
    "one expert": [7],
    "no rows": [0, 0],
}


@pytest.fixture(autouse=True)
def _doubles():
    npu_operators.register()


def results(linear, counts, dtype, precision):
    generator = torch.Generator().manual_seed(0)
    shapes = (sum(counts), 16), (len(counts), 24, 16), (sum(counts), 24)
    rows, stack, cotangent = (torch.randn(shape, generator=generator).to(dtype).to(precision) for shape in shapes)
    outputs = linear(rows.requires_grad_(), stack.requires_grad_())
    return [tensor.double() for tensor in (outputs, *torch.autograd.grad(outputs, (rows, stack), cotangent))]


def grouped(counts, kernels):
    return lambda rows, stack: grouped_linear(rows, stack, torch.tensor(counts).cumsum(0), kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
@pytest.mark.parametrize("name", KERNELS)
def test_it_equals_the_loop_forward_and_backward(name, counts, dtype):
    def loop(rows, stack):
        return torch.cat([own @ matrix.T for own, matrix in zip(rows.split(counts), stack, strict=True)])

    found, limit = results(grouped(counts, KERNELS[name]), counts, dtype, dtype), 1e-5 if dtype.itemsize == 4 else 0.04
    torch.testing.assert_close(found, results(loop, counts, dtype, torch.float64), atol=limit, rtol=limit)


def test_the_portable_forms_operators_do_not_grow_with_the_experts():
    def operators(counts):
        with Operators() as seen:
            results(grouped(counts, PORTABLE_GROUPED), counts, torch.float32, torch.float32)
        return seen.counts

    assert operators([9, 0, 2, 5]) == operators([9, 0, 2, 5] * 32)
    assert operators([9, 0, 2, 5])["bmm"] == 3


def first_expert_for_all(rows, matrices, _):
    return rows @ matrices[0]


def idle_gradients_unwritten(left, right, ends):
    gradient = PORTABLE_GROUPED.gradient(left, right, ends)
    return gradient.masked_fill(~gradient.flatten(1).any(1)[:, None, None], 7)


@pytest.mark.parametrize("fault", [{"product": first_expert_for_all}, {"gradient": idle_gradients_unwritten}])
def test_the_start_up_check_catches_a_wrong_one(fault):
    wrong = Kernels(experts=PORTABLE_GROUPED._replace(**fault))
    assert (
        "experts kernel is wrong" in kernel_faults(wrong, torch.device("cpu"), torch.bfloat16, KernelSizes())["experts"]
    )


def test_the_start_up_check_catches_sizes_that_torch_refuses():
    sizes = KernelSizes(experts=(4, 2 * 50, 96))
    faults = kernel_faults(CUDA_KERNELS.only(["experts"]), torch.device("cpu"), torch.bfloat16, sizes)
    assert "multiple of 16 bytes" in faults["experts"]

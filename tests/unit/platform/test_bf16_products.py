import pytest
import torch

from mm_rl.platform.patches.torch_on_cpu import wide_bf16_products


@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 64), (torch.bfloat16, 1), (torch.float32, 64)])
def test_products_and_gradients_are_the_exact_ones_rounded(dtype, rows):
    chance = torch.Generator().manual_seed(0)
    # Small whole numbers, whose sums are exact in fp32 and not in bf16.
    inputs, weight, outer = (
        torch.randint(-9, 10, size, generator=chance) for size in ((rows, 96), (80, 96), (rows, 80))
    )
    leaves = [tensor.to(dtype).requires_grad_() for tensor in (inputs, weight)]
    library = wide_bf16_products()
    try:
        result = leaves[0] @ leaves[1].T
        result.backward(outer.to(dtype))
    finally:
        wide_bf16_products.cache_clear()
        if library:
            library._destroy()
    assert torch.equal(result, (inputs @ weight.T).to(dtype))
    if rows > 1:
        assert torch.equal(leaves[0].grad, (outer @ weight).to(dtype))
    assert torch.equal(leaves[1].grad, (outer.T @ inputs).to(dtype))

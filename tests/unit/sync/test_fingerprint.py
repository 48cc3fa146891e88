import pytest
import torch

from mm_rl.sync.fingerprint import fingerprint

CHANGES = {
    "two experts": lambda stack: stack[[0, 2, 1]],
    "halves": lambda stack: stack.roll(4, 1),
    "two columns": lambda stack: stack[..., [1, 0, *range(2, 8)]],
    "transposed": lambda stack: stack.mT,
    "signs": lambda stack: -stack,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_it_depends_on_where_each_entry_lies(change, dtype):
    stack = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert fingerprint(change(stack)) != fingerprint(stack)


def test_it_ignores_strides_chunks_and_rows_of_padding():
    stack = torch.randn(5, 300, 400, generator=torch.Generator().manual_seed(0))
    padded = torch.cat([stack.flatten(0, 1), torch.zeros(7, 400)])
    assert fingerprint(stack) == fingerprint(stack.mT.contiguous().mT) == fingerprint(padded)

"""Counting the operators that torch runs."""

import collections

from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.counts[operator.overloadpacket.__name__] += 1
        return operator(*arguments, **options or {})

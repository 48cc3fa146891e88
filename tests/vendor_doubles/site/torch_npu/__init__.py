import torch
from vendor_doubles import npu_operators
from vendor_doubles.runtime import Runtime

npu_operators.register()
torch.npu = Runtime()
torch.UntypedStorage.resize_ = torch.npu.counting_resize()

"""Five of torch_npu's operators. tools/check_ascend_interfaces.py compares the schemas with the real ones."""

import functools
import itertools
import os
from collections import Counter

import torch

from vendor_doubles.maths import above_diagonal, attend

SCHEMAS = {
    "npu_fusion_attention": (
        "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
        "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
        "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
        "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
        'bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, '
        "int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
    ),
    "npu_rms_norm": "(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_swiglu": "(Tensor self, int dim=-1) -> Tensor",
    "npu_rotary_mul": "(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor",
    "npu_grouped_matmul": (
        "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, Tensor[]? offset=None, "
        "Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, "
        "Tensor? group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, "
        "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, int? group_list_type=0, "
        "int? act_type=0, int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, "
        "int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]"
    ),
}
WITHOUT_BACKWARD = {"npu_grouped_matmul"}
CALLS = Counter()
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def npu_fusion_attention(query, key, value, head_num, input_layout, atten_mask, scale, sparse_mode, **rest):
    query_ends, key_ends = rest["actual_seq_qlen"], rest["actual_seq_kvlen"]
    assert input_layout == "TND" and query.ndim == key.ndim == 3 and key.shape == value.shape
    assert query.dtype == key.dtype == value.dtype and query.dtype in _FLOATS
    assert head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 768
    assert rest["keep_prob"] == 1 and rest["pse"] is rest["padding_mask"] is rest["prefix"] is None
    assert 1 <= len(query_ends) == len(key_ends) <= 1024, "too many sequences"
    for ends, tensor in ((query_ends, query), (key_ends, key)):
        assert ends == sorted(ends) and ends[-1] == len(tensor) <= 2**20, "lengths are cumulative, up to 1M"
    if atten_mask is not None:
        assert sparse_mode in (2, 3) and atten_mask.dtype in (torch.bool, torch.uint8)
        assert torch.equal(atten_mask.bool(), _compressed_mask())

    def hidden(queries, keys):
        return None if atten_mask is None else above_diagonal(queries, keys, bottom_right=sparse_mode == 3)

    unused = torch.empty(0)
    return attend(query, key, value, query_ends, key_ends, scale, hidden), unused, unused, unused, 0, 0, 0


@functools.cache
def _compressed_mask():
    return above_diagonal(2048, 2048, bottom_right=False)


def npu_rms_norm(self, gamma, epsilon):
    assert 2 <= self.ndim <= 8 and gamma.shape == self.shape[-1:] and self.dtype == gamma.dtype in _FLOATS
    reciprocal = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * reciprocal * gamma).to(self.dtype), reciprocal


def npu_swiglu(self, dim):
    assert self.numel() and 1 <= self.ndim <= 8 and self.shape[dim] % 2 == 0 and self.dtype in _FLOATS
    a, b = self.float().chunk(2, dim)
    return (a * a.sigmoid() * b).to(self.dtype)


def npu_rotary_mul(self, r1, r2, rotary_mode, rotate):
    assert self.ndim == r1.ndim == 4 and r1.shape == r2.shape and self.dtype == r1.dtype == r2.dtype in _FLOATS
    tokens, batch, heads, size = self.shape
    assert r1.shape == (tokens, 1, 1, size), "of the documented layouts, only SBND with S11D is doubled"
    assert batch < 1000 and heads < 1000 and size < 896 and size % 2 == 0 and max(r1.abs().max(), r2.abs().max()) <= 1
    assert rotary_mode == "half" and rotate is None
    turned = self.float().roll(size // 2, -1) * torch.tensor([-1, 1]).repeat_interleave(size // 2)
    return (r1 * self.float() + r2 * turned).to(self.dtype)


@torch.no_grad()
def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type, **rest):
    (x,), (weight,) = x, weight
    assert rest.pop("act_type") == 0 and all(value is None for value in rest.values())
    assert x.numel() and x.ndim == 2 and x.dtype == weight.dtype in _FLOATS and split_item in (2, 3)
    assert group_list.dtype == torch.int64 and 1 <= len(group_list) <= 1024
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    assert ends == sorted(ends)
    if group_type == 0:
        assert x.is_contiguous() and ends[-1] == len(x) and (weight.is_contiguous() or weight.mT.is_contiguous())
        return [torch.cat([x[span].float() @ own.float() for span, own in zip(spans, weight, strict=True)]).to(x.dtype)]
    assert group_type == 2 and ends[-1] == len(weight) and weight.ndim == 2
    assert x.T.is_contiguous() and weight.is_contiguous(), "x must be transposed, and weight must not"
    return [torch.stack([x[:, span].float() @ weight[span].float() for span in spans]).to(x.dtype)]


@functools.cache
def register():
    """With their schemas, so that torch's dispatcher checks the names and types of the arguments."""
    library = torch.library.Library("npu", "DEF")
    for name, schema in SCHEMAS.items():
        library.define(name + schema)
        library.impl(name, functools.partial(_call, name), "CompositeImplicitAutograd")
    return library


@functools.cache
def operator_folders():
    """CANN builds its table of operators once, at the first of them."""
    return os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")


def _call(name, *values, **options):
    operator_folders()
    CALLS[name] += 1
    arguments = getattr(torch.ops.npu, name).default._schema.arguments
    named = {argument.name: argument.default_value for argument in arguments}
    return globals()[name](**named | dict(zip(named, values, strict=False)) | options)

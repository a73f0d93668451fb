"""The attention function `'bucketdata'`, which keeps the rows of a packed batch apart, and costs what they would alone.

Importing this module registers it, for `model.set_attn_implementation('bucketdata')`. On other input it is `'sdpa'`.
"""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from bucketdata.models.masks import OUR_ATTENTION, within
from bucketdata.models.rows import PackedRows, rows_in
from bucketdata.support.checks import import_extra

__all__: list[str] = []

_transformers = import_extra('transformers', 'transformers')
_sdpa = _transformers.AttentionInterface()['sdpa']


def _attention(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> Any:
    if mask is None or mask.dtype != torch.int64:
        return _sdpa(module, query, key, value, mask, **options)
    return _packed(module, query, key, value, mask, **options), None


# Each batch has other groups, so a compiler could keep nothing.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _packed(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> torch.Tensor:
    """Takes `[1, heads, T, width]`, and gives `[1, T, heads, width]`."""
    rows = rows_in(mask)
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    causal = bool(module.is_causal if is_causal is None else is_causal)
    window = sliding_window if sliding_window and sliding_window < rows.longest else None
    attend = _by_kernel if _has_kernel(query) else _by_groups
    return attend(query, key, value, rows, dropout, scaling, causal, window)[None]


def _has_kernel(query: torch.Tensor) -> bool:
    width = query.shape[-1]
    fits = query.is_cuda and query.dtype in (torch.float16, torch.bfloat16) and width % 8 == 0 and width <= 128
    cuda = torch.backends.cuda
    is_usable = cuda.is_flash_attention_available() and cuda.flash_sdp_enabled()
    return bool(fits and is_usable and torch.cuda.get_device_capability(query.device) >= (8, 0))


def _by_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: PackedRows,
    dropout: float,
    scale: float | None,
    causal: bool,
    window: int | None,
) -> torch.Tensor:
    """This is the kernel behind torch's `varlen_attn`, which has no argument for the dropout that BERT trains with."""
    reach = -1 if window is None else window - 1
    bounds = rows.offsets, rows.offsets, rows.longest, rows.longest
    sides = {'window_size_left': reach, 'window_size_right': 0 if causal else reach}
    results = torch.ops.aten._flash_attention_forward(
        query, key, value, *bounds, dropout, causal, False, scale=scale, **sides
    )
    output: torch.Tensor = results[0]
    return output


def _by_groups(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: PackedRows,
    dropout: float,
    scale: float | None,
    causal: bool,
    window: int | None,
) -> torch.Tensor:
    groups = rows.groups
    if (n_sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(n_sharing, dim=1) for each in (key, value))
    sizes = [n_rows * length for n_rows, length in groups.shapes]
    gathered = (each.index_select(0, groups.places).split(sizes) for each in (query, key, value))
    outputs = []
    for shape, is_real, *tensors in zip(groups.shapes, groups.are_real, *gathered, strict=True):
        # Padding comes last, so a causal query never sees any.
        mask = None if causal else is_real
        if window is not None and window < shape[1]:
            places = torch.arange(shape[1], device=query.device)
            # A slot of padding keeps itself as a key, so that it has one.
            allowed = (places[:, None] == places) | (True if mask is None else mask)
            mask = within(allowed, places[:, None], places, causal, window)
        queries, keys, values = (each.unflatten(0, shape).transpose(1, 2) for each in tensors)
        output = scaled_dot_product_attention(
            queries, keys, values, mask, dropout, causal and mask is None, scale=scale
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, groups.slots)


_transformers.AttentionInterface.register(OUR_ATTENTION, _attention)
_transformers.AttentionMaskInterface.register(OUR_ATTENTION, _transformers.AttentionMaskInterface()['sdpa'])

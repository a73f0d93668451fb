"""The attention function `'bucketdata'`, which keeps the rows of a packed batch apart, and costs what they would alone.

Importing this module registers it, for `model.set_attn_implementation('bucketdata')`. On other input it is `'sdpa'`.
"""

from typing import Any

import torch

from bucketdata.models.masks import OUR_ATTENTION
from bucketdata.models.reach import Reach
from bucketdata.models.rows import PackedRows, is_rows, rows_in
from bucketdata.support.checks import import_extra

__all__: list[str] = []

_transformers = import_extra('transformers', 'transformers')
_sdpa = _transformers.AttentionInterface()['sdpa']


def _attention(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> Any:
    if not is_rows(mask):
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
    window = sliding_window if sliding_window and sliding_window < rows.longest else None
    reach = Reach(bool(module.is_causal if is_causal is None else is_causal), window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if _has_kernel(query, rows):
        return _attend_by_kernel(query, key, value, rows, reach, dropout, scale)[None]
    return rows.groups(query.shape[1]).attend(query, key, value, reach, dropout, scale)[None]


def _has_kernel(query: torch.Tensor, rows: PackedRows) -> bool:
    """Whether torch's variable-length flash attention can take this batch."""
    width = query.shape[-1]
    # Rows of one piece each would take the kernel's path for decoding, which is not for training.
    fits = query.dtype in (torch.float16, torch.bfloat16) and width % 8 == 0 and width <= 128 and rows.longest > 1
    if not fits or not query.is_cuda or torch.version.hip:
        return False
    is_usable = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return bool(is_usable and torch.cuda.get_device_capability(query.device) >= (8, 0))


def _attend_by_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: PackedRows,
    reach: Reach,
    dropout: float,
    scale: float,
) -> torch.Tensor:
    """This is the kernel behind torch's `varlen_attn`, which has no argument for the dropout that BERT trains with."""
    bounds = rows.offsets, rows.offsets, rows.longest, rows.longest
    window = {}
    if reach.window is not None:
        window = {'window_size_left': reach.window - 1, 'window_size_right': 0 if reach.is_causal else reach.window - 1}
    results = torch.ops.aten._flash_attention_forward(
        query, key, value, *bounds, dropout, reach.is_causal, False, scale=scale, **window
    )
    output: torch.Tensor = results[0]
    return output


_transformers.AttentionInterface.register(OUR_ATTENTION, _attention)
_transformers.AttentionMaskInterface.register(OUR_ATTENTION, _transformers.AttentionMaskInterface()['sdpa'])

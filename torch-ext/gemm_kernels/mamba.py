"""State-space layers, under the names and arguments of `mamba_ssm` and `causal_conv1d`."""

from ._mamba.conv import causal_conv1d_fn, causal_conv1d_update
from ._mamba.norm import rmsnorm_fn
from ._mamba.scan import mamba_chunk_scan_combined, selective_scan_fn, selective_state_update

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_state_update",
]

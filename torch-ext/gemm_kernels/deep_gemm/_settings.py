"""DeepGEMM's process-wide settings, which share their state with `configure`."""

from __future__ import annotations

import torch

from .._base.modes import require_count
from .._base.settings import configure
from .._ops import ops

_tc_util = 100


def set_num_sms(new_num_sms: int) -> None:
    """The most SMs that a product occupies; 0 for all."""
    require_count("new_num_sms", new_num_sms, least=0)
    configure(max_sms=new_num_sms or None)


def get_num_sms() -> int:
    """The limit or, without one, the SMs of the current GPU; 0 if there is no GPU either."""
    limit: int = ops.current_settings()[0]
    if limit or not torch.cuda.is_available():
        return limit
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_pdl(new_enable_pdl: bool) -> None:
    configure(dependent_launch=bool(new_enable_pdl))


def get_pdl() -> bool:
    return bool(ops.current_settings()[1])


def set_tc_util(new_tc_util: int) -> None:
    """Only kept for `get_tc_util`: no kernel is throttled."""
    global _tc_util
    require_count("new_tc_util", new_tc_util, least=0, most=100)
    _tc_util = new_tc_util or 100


def get_tc_util() -> int:
    return _tc_util


def set_ignore_compile_dims(new_value: bool) -> None:
    """Has no effect, since nothing is compiled at run time."""


def set_block_size_multiple_of(new_value: int | tuple[int, int]) -> None:
    """Has no effect, since the planner picks the tiles."""

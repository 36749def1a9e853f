"""DeepGEMM's layouts for scales and groups. The products here take scales with any strides."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base.modes import choose, require_count
from .._arguments import require_block, require_two_sizes, tensor
from .._exponents import PER_WORD, require_words
from .._spans import Spans, indices, psum_spans, starts_of, take_rows
from .math import align, ceil_div, pack_ue8m0_to_int

_USUAL_ALIGNMENT = 128
_alignment = _USUAL_ALIGNMENT


def get_mk_alignment_for_contiguous_layout() -> int:
    """Each group of the contiguous layout starts at a multiple of this many rows."""
    return _alignment


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    global _alignment
    require_count("new_value", new_value)
    _alignment = new_value


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    return _USUAL_ALIGNMENT


def get_tma_aligned_size(mn: int, element_size: int) -> int:
    """`mn` elements, rounded up to a multiple of 16 bytes."""
    return align(mn, choose("element_size", element_size, {1: 16, 2: 8, 4: 4, 8: 2, 16: 1}))


def _require_scales(sf: Tensor) -> Tensor:
    if tensor("sf", sf).dtype != torch.float32:
        raise TypeError(f"sf has dtype {sf.dtype}, but must be torch.float32")
    if sf.dim() not in (2, 3):
        raise ValueError(f"sf has shape {list(sf.shape)}, but must have 2 or 3 axes")
    return sf


def _column_major(sf: Tensor) -> Tensor:
    pitch = get_tma_aligned_size(sf.shape[-2], 4)
    strides = (pitch * sf.shape[-1], 1, pitch)[-sf.dim() :]
    return sf if sf.stride() == strides else sf.new_empty_strided(sf.shape, strides).copy_(sf)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """`sf` with contiguous columns that start at multiples of 16 bytes; a copy if it must be."""
    return _column_major(_require_scales(sf))


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor, psum_layout: Tensor | None = None
) -> Tensor:
    """The exponents of `sf`, four to an int32, in that layout. Padding rows may hold anything."""
    return _column_major(pack_ue8m0_to_int(F.pad(_require_scales(sf), (0, -sf.shape[-1] % 4))))


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor,
    grouped_layout: Tensor,
    ks: Sequence[int] | None,
    gran_k: int,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
) -> Tensor:
    """The exponents of `sf` `[K blocks, rows]`, four to an int32 along K; each group starts one.

    `grouped_layout` holds the groups' sizes or, with `use_psum_layout`, their ends. `ks` only sizes
    the result, which without it has room for any groups.
    """
    blocks, rows = tensor("sf", _require_scales(sf), 2).shape
    groups = len(ks) if ks else tensor("grouped_layout", grouped_layout, 1).shape[0]
    sizes = indices("grouped_layout", grouped_layout, groups, sf)
    require_count("gran_k", gran_k)
    k_alignment = _alignment if k_alignment is None else k_alignment
    require_count("k_alignment", k_alignment)
    if groups == 0:
        return sf.new_empty((0, rows), dtype=torch.int32)
    if use_psum_layout:
        sizes = psum_spans(sizes, k_alignment, blocks * gran_k + groups * k_alignment).sizes
    if ks:
        words = sum([ceil_div(k, PER_WORD * gran_k) for k in ks])
    else:
        words = (blocks + (PER_WORD - 1) * groups) // PER_WORD
    counts = ceil_div(sizes.clamp(min=0), gran_k)
    wanted = Spans(starts_of(counts), counts).spread(align(counts, PER_WORD), PER_WORD * words)
    by_word = take_rows(sf, wanted).view(words, PER_WORD, rows).mT
    return pack_ue8m0_to_int(by_word).view(words, rows)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Checks `sf` against the recipe, and lays it out as the products read it fastest."""
    if len(recipe) != (2 if is_sfa is None else 3):
        raise ValueError(f"recipe is {recipe}, but must be two sizes, or three with is_sfa")
    block = (recipe[0 if is_sfa or is_sfa is None else 1], recipe[-1])
    shape = (mn, k) if num_groups is None else (num_groups, mn, k)
    if tensor("sf", sf).dtype == torch.int32:
        require_two_sizes("sf", block)
        require_words("sf", shape, sf, block)
        return _column_major(sf)
    require_block("sf", shape, _require_scales(sf), block)
    return _column_major(sf) if block[0] == 1 else sf


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_col_major_tma_aligned_tensor = get_mn_major_tma_aligned_tensor

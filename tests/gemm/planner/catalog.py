"""The compiled catalogs, and a product that each entry should serve."""

import ctypes
from dataclasses import dataclass

PACKED = ("uint4", "nf4", "mxfp4", "nvfp4", "packed uint8", "packed e4m3")
# The tokens' and the weights' blocks, by an entry's `scales`.
BLOCKS = {
    "blocks": ((1, 128), (128, 128)),
    "rows": ((1, 128), (1, 128)),
    "fine": ((1, 32), (1, 32)),
}


@dataclass(frozen=True)
class Entry:
    index: int
    name: str
    token_type: str
    weight_type: str
    scales: str  # a key of BLOCKS, the type of packed weights' scales, or empty
    gated: bool
    transposed: bool

    @property
    def is_packed(self):
        return self.weight_type in PACKED

    @property
    def shape(self):
        """M, N and K, with partial tiles."""
        # The up half must begin where a run of weights with one scale does.
        n = 432 if not self.gated else 384 if "blocks" in self.name else 416
        return 333, n, 1184

    @property
    def blocks(self):
        """None for an operand without scales."""
        if self.is_packed:
            block = (1, 16 if "-g16" in self.name else 32)
            return None, block[::-1] if self.transposed else block
        if self.gated and self.scales:
            return BLOCKS["blocks"]
        return BLOCKS.get(self.scales, (None, None))


def entries(planner, portable):
    planner.library.catalog.restype = ctypes.c_char_p
    lines = planner.library.catalog(portable).decode().splitlines()
    fields = (line.split(",") for line in lines)
    return [
        Entry(index, *words, gated=bool(gated), transposed=bool(transposed))
        for index, (*words, gated, transposed) in enumerate(fields)
    ]


def instance_reached(planner, entry):
    """The index of the instance that the entry's product runs on under its name, or -1."""

    def integers(*values):
        return (ctypes.c_int * len(values))(*values)

    def texts(*values):
        return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))

    scale_type = entry.scales if entry.is_packed else "float32"
    return planner.library.instance_reached(
        entry.name.encode(),
        integers(*entry.shape),
        texts(entry.token_type, entry.weight_type),
        texts(*(scale_type if block else "" for block in entry.blocks)),
        integers(*(size for block in entry.blocks for size in block or (0, 0))),
        entry.gated,
        entry.transposed,
    )

"""Asks the planners, and checks the tiles that their blocks would take."""

import ctypes
from collections import namedtuple

import numpy as np

RESERVED_PER_BLOCK = 1024
Facts = namedtuple(
    "Facts",
    "instance blocks cluster splits share swapped warpgroups width in_flight tokens weights "
    "columns scale_bytes k_blocks stages slots staging scales barriers total gated "
    "staging_per_warp queues decoding_depth wide relays parcels",
)
PortableFacts = namedtuple(
    "PortableFacts", "instance blocks streamed four_bit warps tokens columns k_blocks total splits"
)


class Planner:
    def __init__(self, library):
        self.library = library
        library.describe.restype = library.describe_again.restype = ctypes.c_char_p
        library.refusal_of.restype = ctypes.c_char_p
        library.walk.restype = library.walk_portable.restype = ctypes.c_int64
        self.instances = range(library.instance_count())
        self.buffer = np.empty((1 << 18, 7), np.int32)

    def ask(self, like, m, n, k, groups=0, masked=False, max_sms=0, invariant=False, sms=132):
        """The facts of the pick, then of every candidate."""
        self.library.set_sms(sms)
        count = self.library.ask(like, m, n, k, groups, masked, max_sms, invariant)
        return self._facts(self.library.facts, Facts, count)

    def ask_portable(
        self, like, m, n, k, groups=0, masked=False, max_sms=0, invariant=False, *, gpu
    ):
        sms, shared_kb = gpu
        self.library.set_sms(sms)
        count = self.library.ask_portable(
            like, m, n, k, groups, masked, max_sms, invariant, shared_kb
        )
        return self._facts(self.library.portable_facts, PortableFacts, count)

    def _facts(self, read, kind, count):
        values = (ctypes.c_int64 * len(kind._fields))()
        plans = []
        for index in range(count):
            read(index, values)
            plans.append(kind(*values))
        return plans

    def walk(self, index, counts, portable=False):
        counts = (ctypes.c_int32 * len(counts))(*counts)
        room = ctypes.c_int64(len(self.buffer))
        walk = self.library.walk_portable if portable else self.library.walk
        visits = walk(index, counts, ctypes.c_void_p(self.buffer.ctypes.data), room)
        assert visits >= 0
        return self.buffer[:visits]


def size(rng, most):
    return max(1, int(most ** rng.random()))


def assert_tiles_cover_once(plan, visits, starts, counts, n):
    _, group, row, rows, col, begin, end = visits.T
    assert (begin < end).all()
    used = (rows > 0) & (col < n)
    group, row, rows, col, begin, end = (x[used] for x in (group, row, rows, col, begin, end))
    within = row - starts[group]
    assert (within >= 0).all() and not (within % plan.tokens).any()
    assert not (col % plan.columns).any()
    assert (rows == np.minimum(counts[group] - within, plan.tokens)).all()

    first_tile = np.concatenate([[0], np.cumsum(-(-counts // plan.tokens))])
    steps = np.zeros((first_tile[-1], -(-n // plan.columns), plan.k_blocks + 1), int)
    tile = (first_tile[group] + within // plan.tokens, col // plan.columns)
    np.add.at(steps, (*tile, begin), 1)
    np.add.at(steps, (*tile, end), -1)
    assert (steps.cumsum(-1)[..., :-1] == 1).all()

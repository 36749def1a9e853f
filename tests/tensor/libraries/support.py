import torch

from ...support.checks import assert_same_bits, tensors_in
from ...support.data import BF16, F16, F32
from ..support import F64, exact, values

# Relative to the result's norm. TF32 would be off by 3e-4.
TOLERANCE = {F64: 1e-12, F32: 2e-5, F16: 2e-3, BF16: 1.6e-2}


def assert_near(result, expected, dtype=None):
    assert result.shape == expected.shape
    result = result.cpu()
    error = torch.linalg.vector_norm(result.to(expected.dtype) - expected)
    assert error <= TOLERANCE[dtype or result.dtype] * torch.linalg.vector_norm(expected)


def run_twice(function, *arguments, **options):
    """Its result, which has the same bits each time and leaves the arguments alone."""
    before = [each.clone() for each in tensors_in(arguments)]
    result = function(*arguments, **options)
    assert_same_bits(function(*arguments, **options), result)
    assert_same_bits(tensors_in(arguments), before)
    return result


def exactly(function, *arguments, **options):
    return function(*map(exact, arguments), **options)


def definite(stack, size, dtype):
    root = values([*stack, size, size], F64)
    return (root @ root.mT / max(size, 1) + torch.eye(size)).to(dtype)


def assert_orthonormal_columns(matrix):
    gram = exact(matrix).mT @ exact(matrix)
    assert_near(gram, torch.eye(gram.shape[-1], dtype=F64).expand_as(gram), matrix.dtype)

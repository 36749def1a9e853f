/* The table of elementwise operations. The constants of tensor.h, the checks, both back ends and
 * the Python functions are all made from it. Each has the meaning of torch's function of that name.
 *
 * A row is X(NAME, name, code, types, operands, names). `names` are those of the operands and then,
 * if there is one more, of the factor; the defaults in it are Python's. `types` is one of:
 *
 *   FLOATS    float64, float32, float16 and bfloat16
 *   INTEGERS  int64, int32, int16, int8 and uint8
 *   NUMBERS   FLOATS and INTEGERS
 *   BITS      INTEGERS and bool
 *   ALL       NUMBERS and bool
 *   TEST      ALL, with a bool result
 *   SELECT    ALL, after a first operand that is bool
 *   CAST      ALL and FP8, with a result of any of those
 */
#ifndef GEMM_KERNELS_TENSOR_TABLE_H
#define GEMM_KERNELS_TENSOR_TABLE_H

/* clang-format off */
#define GK_ELEMENTWISE_TABLE(X) \
  X(CAST, cast, 1, CAST, 1, "input") \
  X(ABS, abs, 2, NUMBERS, 1, "input") \
  X(NEG, neg, 3, NUMBERS, 1, "input") \
  X(SIGN, sign, 4, NUMBERS, 1, "input") \
  X(CEIL, ceil, 5, NUMBERS, 1, "input") \
  X(FLOOR, floor, 6, NUMBERS, 1, "input") \
  X(ROUND, round, 7, NUMBERS, 1, "input") \
  X(TRUNC, trunc, 8, NUMBERS, 1, "input") \
  X(SQUARE, square, 9, NUMBERS, 1, "input") \
  X(RELU, relu, 10, NUMBERS, 1, "input") \
  X(RELU6, relu6, 11, NUMBERS, 1, "input") \
  X(FRAC, frac, 12, FLOATS, 1, "input") \
  X(SQRT, sqrt, 13, FLOATS, 1, "input") \
  X(RSQRT, rsqrt, 14, FLOATS, 1, "input") \
  X(RECIPROCAL, reciprocal, 15, FLOATS, 1, "input") \
  X(EXP, exp, 16, FLOATS, 1, "input") \
  X(EXP2, exp2, 17, FLOATS, 1, "input") \
  X(EXPM1, expm1, 18, FLOATS, 1, "input") \
  X(LOG, log, 19, FLOATS, 1, "input") \
  X(LOG2, log2, 20, FLOATS, 1, "input") \
  X(LOG10, log10, 21, FLOATS, 1, "input") \
  X(LOG1P, log1p, 22, FLOATS, 1, "input") \
  X(SIN, sin, 23, FLOATS, 1, "input") \
  X(COS, cos, 24, FLOATS, 1, "input") \
  X(TAN, tan, 25, FLOATS, 1, "input") \
  X(ASIN, asin, 26, FLOATS, 1, "input") \
  X(ACOS, acos, 27, FLOATS, 1, "input") \
  X(ATAN, atan, 28, FLOATS, 1, "input") \
  X(SINH, sinh, 29, FLOATS, 1, "input") \
  X(COSH, cosh, 30, FLOATS, 1, "input") \
  X(TANH, tanh, 31, FLOATS, 1, "input") \
  X(ASINH, asinh, 32, FLOATS, 1, "input") \
  X(ACOSH, acosh, 33, FLOATS, 1, "input") \
  X(ATANH, atanh, 34, FLOATS, 1, "input") \
  X(ERF, erf, 35, FLOATS, 1, "input") \
  X(ERFC, erfc, 36, FLOATS, 1, "input") \
  X(LGAMMA, lgamma, 37, FLOATS, 1, "input") \
  X(SIGMOID, sigmoid, 38, FLOATS, 1, "input") \
  X(LOGSIGMOID, logsigmoid, 39, FLOATS, 1, "input") \
  X(GELU, gelu, 40, FLOATS, 1, "input") \
  X(GELU_TANH, gelu_tanh, 41, FLOATS, 1, "input") \
  X(SILU, silu, 42, FLOATS, 1, "input") \
  X(MISH, mish, 43, FLOATS, 1, "input") \
  X(SELU, selu, 44, FLOATS, 1, "input") \
  X(HARDSIGMOID, hardsigmoid, 45, FLOATS, 1, "input") \
  X(HARDSWISH, hardswish, 46, FLOATS, 1, "input") \
  X(SOFTSIGN, softsign, 47, FLOATS, 1, "input") \
  X(TANHSHRINK, tanhshrink, 48, FLOATS, 1, "input") \
  X(SIGNBIT, signbit, 49, TEST, 1, "input") \
  X(ISNAN, isnan, 50, TEST, 1, "input") \
  X(ISINF, isinf, 51, TEST, 1, "input") \
  X(ISFINITE, isfinite, 52, TEST, 1, "input") \
  X(ISPOSINF, isposinf, 53, TEST, 1, "input") \
  X(ISNEGINF, isneginf, 54, TEST, 1, "input") \
  X(LOGICAL_NOT, logical_not, 55, TEST, 1, "input") \
  X(BITWISE_NOT, bitwise_not, 56, BITS, 1, "input") \
  X(LEAKY_RELU, leaky_relu, 57, FLOATS, 2, "input negative_slope=0.01") \
  X(ELU, elu, 58, FLOATS, 2, "input alpha=1.0") \
  X(CELU, celu, 59, FLOATS, 2, "input alpha=1.0") \
  X(HARDSHRINK, hardshrink, 60, FLOATS, 2, "input lambd=0.5") \
  X(SOFTSHRINK, softshrink, 61, FLOATS, 2, "input lambd=0.5") \
  X(ADD, add, 62, ALL, 2, "input other alpha=1") \
  X(SUB, sub, 63, NUMBERS, 2, "input other alpha=1") \
  X(MUL, mul, 64, ALL, 2, "input other") \
  X(MINIMUM, minimum, 65, ALL, 2, "input other") \
  X(MAXIMUM, maximum, 66, ALL, 2, "input other") \
  X(FMIN, fmin, 67, ALL, 2, "input other") \
  X(FMAX, fmax, 68, ALL, 2, "input other") \
  X(TRUNC_DIVIDE, trunc_divide, 69, NUMBERS, 2, "input other") \
  X(FLOOR_DIVIDE, floor_divide, 70, NUMBERS, 2, "input other") \
  X(FMOD, fmod, 71, NUMBERS, 2, "input other") \
  X(REMAINDER, remainder, 72, NUMBERS, 2, "input other") \
  X(POW, pow, 73, NUMBERS, 2, "input exponent") \
  X(DIV, div, 74, FLOATS, 2, "input other") \
  X(ATAN2, atan2, 75, FLOATS, 2, "input other") \
  X(HYPOT, hypot, 76, FLOATS, 2, "input other") \
  X(COPYSIGN, copysign, 77, FLOATS, 2, "input other") \
  X(LOGADDEXP, logaddexp, 78, FLOATS, 2, "input other") \
  X(EQ, eq, 79, TEST, 2, "input other") \
  X(NE, ne, 80, TEST, 2, "input other") \
  X(LT, lt, 81, TEST, 2, "input other") \
  X(LE, le, 82, TEST, 2, "input other") \
  X(GT, gt, 83, TEST, 2, "input other") \
  X(GE, ge, 84, TEST, 2, "input other") \
  X(LOGICAL_AND, logical_and, 85, TEST, 2, "input other") \
  X(LOGICAL_OR, logical_or, 86, TEST, 2, "input other") \
  X(LOGICAL_XOR, logical_xor, 87, TEST, 2, "input other") \
  X(BITWISE_AND, bitwise_and, 88, BITS, 2, "input other") \
  X(BITWISE_OR, bitwise_or, 89, BITS, 2, "input other") \
  X(BITWISE_XOR, bitwise_xor, 90, BITS, 2, "input other") \
  X(BITWISE_LEFT_SHIFT, bitwise_left_shift, 91, INTEGERS, 2, "input other") \
  X(BITWISE_RIGHT_SHIFT, bitwise_right_shift, 92, INTEGERS, 2, "input other") \
  X(WHERE, where, 93, SELECT, 3, "condition input other") \
  X(CLAMP, clamp, 94, NUMBERS, 3, "input min max") \
  X(LERP, lerp, 95, FLOATS, 3, "input end weight") \
  X(ADDCMUL, addcmul, 96, NUMBERS, 3, "input tensor1 tensor2 value=1") \
  X(ADDCDIV, addcdiv, 97, FLOATS, 3, "input tensor1 tensor2 value=1") \
  X(HARDTANH, hardtanh, 98, FLOATS, 3, "input min_val=-1.0 max_val=1.0") \
  X(SOFTPLUS, softplus, 99, FLOATS, 3, "input beta=1.0 threshold=20.0") \
  X(THRESHOLD, threshold, 100, FLOATS, 3, "input threshold value")
/* clang-format on */

#endif /* GEMM_KERNELS_TENSOR_TABLE_H */

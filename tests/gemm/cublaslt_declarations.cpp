// Compiles only if our declarations of cuBLASLt agree with NVIDIA's. The test appends a
// SAME_FUNCTION for each symbol that library.cpp looks up.
#include <cublasLt.h>

#include <type_traits>

#include "ops/gemm/cublaslt/library.h"

using namespace gk::cublaslt;

// Our type for each of NVIDIA's.
template <class Theirs>
struct Translation {
  using Type = Theirs;
};
template <class Theirs>
using Ours = typename Translation<Theirs>::Type;

template <class Theirs>
struct Translation<Theirs*> {
  using Type = Ours<Theirs>*;
};
template <class Theirs>
struct Translation<const Theirs> {
  using Type = const Ours<Theirs>;
};
template <class Result, class... Arguments>
struct Translation<Result(Arguments...)> {
  using Type = Ours<Result>(Ours<Arguments>...);
};

#define SAME_TYPE(OURS, THEIRS) \
  template <>                   \
  struct Translation<THEIRS> {  \
    using Type = OURS;          \
  };                            \
  static_assert(sizeof(OURS) == sizeof(THEIRS) && alignof(OURS) == alignof(THEIRS), #OURS)

SAME_TYPE(Status, cublasStatus_t);
SAME_TYPE(int, cublasComputeType_t);
SAME_TYPE(int, cudaDataType_t);
SAME_TYPE(OperationKey, cublasLtMatmulDescAttributes_t);
SAME_TYPE(LayoutKey, cublasLtMatrixLayoutAttribute_t);
SAME_TYPE(PreferenceKey, cublasLtMatmulPreferenceAttributes_t);
SAME_TYPE(Context*, cublasLtHandle_t);
SAME_TYPE(Operation*, cublasLtMatmulDesc_t);
SAME_TYPE(Layout*, cublasLtMatrixLayout_t);
SAME_TYPE(Preference*, cublasLtMatmulPreference_t);
SAME_TYPE(Algorithm, cublasLtMatmulAlgo_t);
SAME_TYPE(Suggestion, cublasLtMatmulHeuristicResult_t);
SAME_TYPE(void*, cudaStream_t);

#define SAME_FIELD(OURS, OUR_FIELD, THEIRS, THEIR_FIELD)                                  \
  static_assert(                                                                          \
      offsetof(OURS, OUR_FIELD) == offsetof(THEIRS, THEIR_FIELD) &&                       \
          std::is_same_v<decltype(OURS::OUR_FIELD), Ours<decltype(THEIRS::THEIR_FIELD)>>, \
      #OURS "::" #OUR_FIELD)

SAME_FIELD(Algorithm, data, cublasLtMatmulAlgo_t, data);
SAME_FIELD(Suggestion, algorithm, cublasLtMatmulHeuristicResult_t, algo);
SAME_FIELD(Suggestion, workspace_bytes, cublasLtMatmulHeuristicResult_t, workspaceSize);
SAME_FIELD(Suggestion, state, cublasLtMatmulHeuristicResult_t, state);
SAME_FIELD(Suggestion, waves, cublasLtMatmulHeuristicResult_t, wavesCount);
SAME_FIELD(Suggestion, reserved, cublasLtMatmulHeuristicResult_t, reserved);

// Sizes count too, since attributes are passed as bytes.
#define SAME_VALUE(OURS, THEIRS) \
  static_assert(int64_t(OURS) == int64_t(THEIRS) && sizeof(OURS) == sizeof(THEIRS), #OURS)

SAME_VALUE(kSuccess, CUBLAS_STATUS_SUCCESS);
SAME_VALUE(kNotSupported, CUBLAS_STATUS_NOT_SUPPORTED);
SAME_VALUE(kComputeF32, CUBLAS_COMPUTE_32F);
SAME_VALUE(kAsIs, CUBLAS_OP_N);
SAME_VALUE(kTransposed, CUBLAS_OP_T);
SAME_VALUE(kBiasEpilogue, CUBLASLT_EPILOGUE_BIAS);
SAME_VALUE(kReduceInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
SAME_VALUE(kReduceAnyhow, CUBLASLT_REDUCTION_SCHEME_MASK);
SAME_VALUE(OperationKey::transpose_a, CUBLASLT_MATMUL_DESC_TRANSA);
SAME_VALUE(OperationKey::transpose_b, CUBLASLT_MATMUL_DESC_TRANSB);
SAME_VALUE(OperationKey::epilogue, CUBLASLT_MATMUL_DESC_EPILOGUE);
SAME_VALUE(OperationKey::bias_pointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
SAME_VALUE(OperationKey::sm_count, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
SAME_VALUE(LayoutKey::batch_count, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
SAME_VALUE(LayoutKey::batch_stride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
SAME_VALUE(PreferenceKey::max_workspace_bytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
SAME_VALUE(PreferenceKey::reduction_schemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
SAME_VALUE(PreferenceKey::alignment_a, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
SAME_VALUE(PreferenceKey::alignment_b, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
SAME_VALUE(PreferenceKey::alignment_c, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES);
SAME_VALUE(PreferenceKey::alignment_d, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);

#define SAME_FUNCTION(OURS, THEIRS)                                               \
  static_assert(std::is_same_v<decltype(Library::OURS), Ours<decltype(&THEIRS)>>, \
                "Library:"                                                        \
                ":" #OURS)

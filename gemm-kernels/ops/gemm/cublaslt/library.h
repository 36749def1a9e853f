// The part of cuBLASLt's ABI that we use. It is opened at run time, so that only the calls that
// need it depend on it, and declared here, so that building needs no header of it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gk::cublaslt {

using Status = int;
inline constexpr Status kSuccess = 0, kNotSupported = 15;

inline constexpr int kComputeF32 = 68;  // never TF32
inline constexpr int32_t kAsIs = 0, kTransposed = 1;
inline constexpr uint32_t kBiasEpilogue = 4;
inline constexpr uint32_t kReduceInComputeType = 2, kReduceAnyhow = 7;

enum class OperationKey : int {
  transpose_a = 3,
  transpose_b = 4,
  epilogue = 7,
  bias_pointer = 8,
  sm_count = 15,
};

enum class LayoutKey : int { batch_count = 5, batch_stride = 6 };

enum class PreferenceKey : int {
  max_workspace_bytes = 1,
  reduction_schemes = 3,
  alignment_a = 5,
  alignment_b = 6,
  alignment_c = 7,
  alignment_d = 8,
};

struct Context;
struct Operation;
struct Layout;
struct Preference;

struct Algorithm {
  uint64_t data[8];
};

struct Suggestion {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status state;
  float waves;
  int reserved[4];
};

struct Library {
  const char* (*describe)(Status);
  Status (*create_context)(Context**);
  Status (*create_operation)(Operation**, int compute_type, int scale_type);
  Status (*set_operation)(Operation*, OperationKey, const void* value, size_t bytes);
  Status (*destroy_operation)(Operation*);
  Status (*create_layout)(Layout**, int type, uint64_t rows, uint64_t cols, int64_t stride);
  Status (*set_layout)(Layout*, LayoutKey, const void* value, size_t bytes);
  Status (*destroy_layout)(Layout*);
  Status (*create_preference)(Preference**);
  Status (*set_preference)(Preference*, PreferenceKey, const void* value, size_t bytes);
  Status (*destroy_preference)(Preference*);
  Status (*suggest)(Context*, Operation*, Layout* a, Layout* b, Layout* c, Layout* d, Preference*,
                    int wanted, Suggestion*, int* found);
  Status (*matmul)(Context*, Operation*, const void* alpha, const void* a, Layout*, const void* b,
                   Layout*, const void* beta, const void* c, Layout*, void* d, Layout*,
                   const Algorithm*, void* workspace, size_t workspace_bytes, void* stream);
};

// Throws if cuBLASLt is missing.
const Library& library();

// Throws a device fault that says what was being done.
void check(Status status, const char* doing);

// One for each device, shared by all threads and never destroyed.
Context* context(int device);

}  // namespace gk::cublaslt

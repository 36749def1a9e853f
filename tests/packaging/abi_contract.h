// Breaks one part of a valid call of the C ABI at a time, on the CPU. Each family states its calls
// in tests/FAMILY/abi_cases.cpp, and all are compiled as one file with abi_contract.cpp.
// Each struct and buffer is a heap block of its exact size, so AddressSanitizer sees any overrun.
#pragma once

#include <gemm_kernels.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <string>
#include <thread>
#include <vector>

using Bytes = std::vector<unsigned char>;
constexpr int64_t kRows = 6, kCols = 40, kDepth = 160, kExperts = 3, kInner = 32, kTop = 2;
int checks = 0, failures = 0, calls_with_workspace = 0;

void report(bool holds, const std::string& claim) {
  ++checks;
  if (holds) return;
  ++failures;
  printf("FAILED %s (last error: %s)\n", claim.c_str(), gk_last_error());
}

struct Outcome {
  gk_status status;
  std::deque<Bytes> memory;
  bool operator==(const Outcome&) const = default;
};

class Call {
 public:
  explicit Call(const char* name) : name_(name) { link(options_, gk_options{}); }

  // Points `slot` at a copy of `value`, and remembers the slot for the checks of struct sizes.
  template <class Struct>
  Struct* link(const Struct*& slot, Struct value) {
    value.struct_size = sizeof value;
    Bytes& block = structs_.emplace_back(sizeof value);
    memcpy(block.data(), &value, sizeof value);
    slot = reinterpret_cast<Struct*>(block.data());
    slots_.push_back({&slot, &block});
    return reinterpret_cast<Struct*>(block.data());
  }

  // Bytes of 0x30 are a small, finite number in every float type; integers are 1.
  void tensor(const gk_tensor*& slot, gk_dtype dtype, std::vector<int64_t> sizes) {
    size_t bits = dtype == GK_UINT4 ? 4 : dtype == GK_FLOAT8_E4M3 || dtype == GK_UINT8 ? 8 : 32;
    if (dtype == GK_INT64) bits = 64;
    for (const int64_t size : sizes) bits *= size;
    const size_t bytes = (bits + 7) / 8;
    Bytes& data = memory_.emplace_back(bytes, 0x30);
    for (size_t i = 0; dtype == GK_INT32 && i < bytes; ++i) data[i] = i % 4 == 0;
    const auto& kept = sizes_.emplace_back(sizes);
    const int rank = kept.size();
    tensors_.push_back(link(slot, {0, data.data(), dtype, GK_CPU, 0, rank, kept.data(), nullptr}));
  }

  void operand(const gk_operand*& slot, std::vector<int64_t> sizes) {
    gk_operand* operand = link(slot, {});
    tensor(operand->data, GK_FLOAT8_E4M3, sizes);
    sizes.back() = (sizes.back() + 127) / 128;
    tensor(operand->scale, GK_FLOAT32, sizes);
  }

  // 4-bit, with every optional part.
  void packed_weights(const gk_operand*& slot, std::vector<int64_t> sizes) {
    gk_operand* operand = link(slot, {});
    tensor(operand->data, GK_UINT4, sizes);
    std::vector<int64_t> columns = sizes;
    columns.erase(columns.end() - 2);
    tensor(operand->order, GK_INT32, columns);
    sizes.back() = (sizes.back() + 127) / 128;
    tensor(operand->scale, GK_FLOAT32, sizes);
    tensor(operand->zero_point, GK_UINT8, sizes);
    sizes.back() = 1;
    tensor(operand->global_scale, GK_FLOAT32, sizes);
  }

  template <class Args>
  Args* arguments(gk_status (*query)(const Args*, const gk_options*, size_t*),
                  gk_status (*run)(const Args*, const gk_options*, void*, size_t, void*)) {
    static const Args* args;
    query_ = [=, this](size_t* size) { return query(args, options_, size); };
    run_ = [=, this](void* at, size_t size) { return run(args, options_, at, size, nullptr); };
    return link(args, {});
  }

  void runs_only_on_cuda() { success_ = GK_UNSUPPORTED; }

  void check_everything() {
    initial_ = memory_;
    expect(query_(&needed_) == success_ && memory_ == initial_, "the query writes to no tensor");
    valid_ = attempt();
    expect(valid_.status == success_ && (valid_.memory != initial_) == (success_ == GK_OK),
           "the valid call writes a result if it runs");
    expect(query_(nullptr) == GK_INVALID_VALUE, "a query with nowhere to answer is refused");
    check_workspace();
    for (gk_tensor* tensor : tensors_) check_tensor(*tensor);
    for (const Slot& slot : slots_) check_struct(slot);
    for (gk_tensor* tensor : tensors_) tensor->device_type = GK_CUDA;
    expect_refusal(GK_UNSUPPORTED, "CUDA tensors in a CPU build");
    expect(strstr(gk_last_error(), "CPU-only"), "the message says that the build is CPU-only");
  }

 private:
  struct Slot {
    void* pointer;  // to the pointer to the struct
    Bytes* original;
  };

  void expect(bool holds, const std::string& claim) { report(holds, name_ + (": " + claim)); }

  Outcome attempt(void* workspace, size_t size) {
    Outcome outcome{run_(workspace, size), memory_};
    for (size_t i = 0; i < memory_.size(); ++i) memory_[i] = initial_[i];
    return outcome;
  }

  Outcome attempt() {
    size_t size = 0;
    const gk_status queried = query_(&size);
    const Outcome outcome = attempt(Bytes(size).data(), size);
    expect(outcome.status == queried, "the query and the run agree");
    return outcome;
  }

  void expect_refusal(gk_status status, const std::string& fault) {
    expect(attempt() == Outcome{status, initial_}, fault + " is refused, and nothing is written");
  }

  void check_workspace() {
    expect(attempt(nullptr, needed_ + 1) == Outcome{GK_INVALID_VALUE, initial_}, "NULL workspace");
    expect(attempt(Bytes(needed_ + 1).data() + 1, needed_) == valid_, "an unaligned workspace");
    if (needed_ == 0) return;
    ++calls_with_workspace;
    const Outcome refused{GK_WORKSPACE_TOO_SMALL, initial_};
    expect(attempt(Bytes(needed_ - 1).data(), needed_ - 1) == refused, "a short workspace");
    expect(attempt(nullptr, 0) == refused, "no workspace");
  }

  void check_tensor(gk_tensor& tensor) {
    const gk_tensor valid = tensor;
    const auto refuse = [&](auto& field, auto value, const char* fault,
                            gk_status status = GK_INVALID_VALUE) {
      field = value;
      expect_refusal(status, fault);
      tensor = valid;
    };
    const auto all = [&](int64_t value) { return std::vector<int64_t>(valid.rank, value); };
    refuse(tensor.data, nullptr, "NULL data");
    refuse(tensor.sizes, nullptr, "NULL sizes");
    refuse(tensor.rank, -1, "a negative rank");
    refuse(tensor.rank, GK_MAX_RANK + 1, "too large a rank");
    refuse(tensor.dtype, 1000, "an unknown type", GK_INVALID_TYPE);
    refuse(tensor.device_type, 1000, "an unknown device");
    for (const int64_t extreme : {int64_t{-1}, INT64_MIN, int64_t{1} << 62, INT64_MAX}) {
      refuse(tensor.sizes, all(extreme).data(), "a negative or overflowing size");
      refuse(tensor.strides, all(extreme).data(), "a negative or overflowing stride");
    }
  }

  Outcome attempt_with(const Slot& slot, const void* replacement) {
    const void* original = slot.original->data();
    memcpy(slot.pointer, &replacement, sizeof replacement);
    const Outcome outcome = attempt();
    memcpy(slot.pointer, &original, sizeof original);
    return outcome;
  }

  // The struct's first `kept` bytes, padded with zeros to `size`.
  static Bytes resized(const Slot& slot, size_t kept, size_t size) {
    Bytes block(size);
    memcpy(block.data(), slot.original->data(), kept);
    memcpy(block.data(), &size, sizeof size);
    return block;
  }

  void check_struct(const Slot& slot) {
    const size_t full = slot.original->size();
    const Outcome invalid{GK_INVALID_VALUE, initial_};
    for (size_t size = sizeof(size_t); size < full; size += sizeof(size_t)) {
      expect(attempt_with(slot, resized(slot, size, size).data()) ==
                 attempt_with(slot, resized(slot, size, full).data()),
             "an older header's struct acts as one whose later fields are zero");
    }
    Bytes longer = resized(slot, full, full + 16);
    expect(attempt_with(slot, longer.data()) == valid_, "a longer struct with a zero tail works");
    longer.back() = 1;
    expect(attempt_with(slot, longer.data()) == invalid, "an unknown field is refused");
    expect(attempt_with(slot, Bytes(sizeof(size_t)).data()) == invalid, "struct_size 0 is refused");

    const Outcome absent = attempt_with(slot, nullptr);
    if (slot.pointer == &options_) {
      expect(absent == valid_, "NULL options are the defaults");
    } else {
      expect(absent == invalid || absent.status == success_,
             "NULL is refused unless it is optional");
    }
  }

  const char* name_;
  const gk_options* options_;
  std::function<gk_status(size_t*)> query_;
  std::function<gk_status(void*, size_t)> run_;
  std::deque<Bytes> structs_, memory_, initial_;
  std::deque<std::vector<int64_t>> sizes_;
  std::vector<Slot> slots_;
  std::vector<gk_tensor*> tensors_;
  size_t needed_ = 0;
  gk_status success_ = GK_OK;  // what a valid call returns on the CPU
  Outcome valid_;
};

#define CHECK_OPERATION(NAME, ...)                                       \
  {                                                                      \
    Call call(#NAME);                                                    \
    auto& args = *call.arguments(gk_##NAME##_workspace_size, gk_##NAME); \
    __VA_ARGS__;                                                         \
    call.check_everything();                                             \
  }

gk_tensor tensor_of(void* data, gk_dtype dtype, const std::vector<int64_t>& sizes) {
  return {sizeof(gk_tensor), data, dtype, GK_CPU, 0, int32_t(sizes.size()), sizes.data(), nullptr};
}

std::vector<void (*)()> cases;

#define ABI_CASE(NAME)                                         \
  void NAME();                                                 \
  const bool NAME##_is_listed = (cases.push_back(NAME), true); \
  void NAME()

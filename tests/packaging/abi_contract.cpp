// Breaks one part of a valid call at a time, for every operation of the C ABI, on the CPU.
// Each struct and buffer is a heap block of its exact size, so AddressSanitizer sees any overrun.
#include <gemm_kernels.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <string>
#include <thread>
#include <vector>

namespace {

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
  }

  template <class Args>
  Args* arguments(gk_status (*query)(const Args*, const gk_options*, size_t*),
                  gk_status (*run)(const Args*, const gk_options*, void*, size_t, void*)) {
    static const Args* args;
    query_ = [=, this](size_t* size) { return query(args, options_, size); };
    run_ = [=, this](void* at, size_t size) { return run(args, options_, at, size, nullptr); };
    return link(args, {});
  }

  void check_everything() {
    initial_ = memory_;
    expect(query_(&needed_) == GK_OK && memory_ == initial_, "the query writes to no tensor");
    valid_ = attempt();
    expect(valid_.status == GK_OK && valid_.memory != initial_, "the valid call writes a result");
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
      expect(absent == invalid || absent.status == GK_OK, "NULL is refused unless it is optional");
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

// Ways to call a norm that Python has no words for.
void check_norm_aliases_and_blocks() {
  const std::vector<int64_t> sizes = {2, 2}, per_row = {2, 1}, shared = {1, 1};
  float x[] = {1, 2, 3, 4}, residual[] = {0, -3, 1, 0, 0}, scales[2];
  uint8_t codes[4];
  Bytes workspace(1024);
  const gk_tensor input = tensor_of(x, GK_FLOAT32, sizes),
                  added = tensor_of(residual, GK_FLOAT32, sizes);
  const gk_tensor data = tensor_of(codes, GK_FLOAT8_E4M3, sizes);
  const auto norm = [&](const gk_tensor& sum, const std::vector<int64_t>& scale_sizes) {
    const gk_tensor scale = tensor_of(scales, GK_FLOAT32, scale_sizes);
    const gk_operand out = {sizeof out, &data, &scale, 0, 0, nullptr, nullptr};
    const gk_quantize_norm_args args = {sizeof args, &input, &out,    nullptr, nullptr,
                                        &added,      &sum,   nullptr, 0,       0};
    return gk_quantize_norm(&args, nullptr, workspace.data(), workspace.size(), nullptr);
  };
  report(norm(added, shared) == GK_INVALID_VALUE, "a norm's rows cannot share a scale");
  report(norm(added, sizes) == GK_INVALID_VALUE, "a norm has no scale for each element");
  report(norm(tensor_of(residual + 1, GK_FLOAT32, sizes), per_row) == GK_INVALID_VALUE,
         "a sum that is shifted against the residual is refused");
  report(norm(added, per_row) == GK_OK && residual[1] == -1 && residual[2] == 4 &&
             codes[0] == 0x7e && codes[1] == 0xfe,
         "a norm's sum may replace the residual");
  report(norm(input, per_row) == GK_OK && x[0] == 2 && x[3] == 8, "a norm's sum may replace x");
}

void check_custom_gate() {
  const std::vector<int64_t> one = {1, 1}, first_sizes = {1, 2, 1}, second_sizes = {1, 1, 1};
  float x = 2, first[] = {3, 5}, second = 7, weight = 1, y = 0;
  int32_t id = 0, answer = 0;
  const gk_tensor input = tensor_of(&x, GK_FLOAT32, one), out = tensor_of(&y, GK_FLOAT32, one);
  const gk_tensor ids = tensor_of(&id, GK_INT32, one),
                  weights = tensor_of(&weight, GK_FLOAT32, one);
  const gk_tensor data[] = {tensor_of(first, GK_FLOAT32, first_sizes),
                            tensor_of(&second, GK_FLOAT32, second_sizes)};
  const gk_operand gate_up = {sizeof gate_up, &data[0], nullptr, 0, 0, nullptr, nullptr},
                   down = {sizeof down, &data[1], nullptr, 0, 0, nullptr, nullptr};
  const auto subtract = [](void* user_data, const gk_tensor* gate, const gk_tensor* up,
                           const gk_operand* inner, void*) {
    *static_cast<float*>(inner->data->data) =
        *static_cast<float*>(up->data) - *static_cast<float*>(gate->data);
    return *static_cast<int32_t*>(user_data);
  };
  gk_moe_args args = {sizeof args, &input,  &gate_up, &down, &ids,     &weights, &out,
                      nullptr,     nullptr, nullptr,  0,     subtract, &answer};
  Bytes workspace(1 << 16);
  const auto run = [&] {
    return gk_moe(&args, nullptr, workspace.data(), workspace.size(), nullptr);
  };
  report(run() == GK_OK && y == (10 - 6) * 7, "moe uses a custom gate");
  answer = 3;
  report(run() == GK_DEVICE_ERROR && strstr(gk_last_error(), "returned 3"),
         "its failure ends the run");
  gk_gated_activation activation{};
  activation.struct_size = sizeof activation;
  args.activation = &activation;
  report(run() == GK_INVALID_VALUE, "a custom gate beside an activation is refused");
}

void check_groups_in_series() {
  const std::vector<int64_t> sizes = {2, 384}, stacked = {3, 2, 2}, by_columns = {1, 2};
  // Rows of 128 ones and twos, then rows of 256 threes and fours.
  std::vector<float> values;
  for (const int value : {1, 2, 3, 4}) values.insert(values.end(), value < 3 ? 128 : 256, value);
  std::vector<float> sums(12, -1.0f);
  gk_tensor data = tensor_of(values.data(), GK_FLOAT32, sizes);
  const gk_tensor out = tensor_of(sums.data(), GK_FLOAT32, stacked);
  const gk_operand both = {sizeof both, &data, nullptr, 0, 0, nullptr, nullptr};
  gk_k_grouped_gemm_args args = {sizeof args, &both, &both, &out, nullptr, nullptr, nullptr};
  const auto run = [&](std::vector<int64_t> ks) {
    args.sizes = ks.data();
    return gk_k_grouped_gemm(&args, nullptr, nullptr, 0, nullptr);
  };
  for (const auto& wrong : {std::vector<int64_t>{128, 0, 128}, {128, 64, 192}, {512, -128, 0}}) {
    report(run(wrong) == GK_INVALID_VALUE && strstr(gk_last_error(), "sizes") && sums[0] == -1,
           "sizes that are not whole blocks of K are refused");
  }
  const std::vector<float> expected = {128, 256, 256, 512, 0, 0, 0, 0, 2304, 3072, 3072, 4096};
  report(run({128, 0, 256}) == GK_OK && sums == expected, "each group is a matrix of its own");
  data.strides = by_columns.data();
  report(run({128, 0, 256}) == GK_INVALID_VALUE, "operands in series are row-major");
  data.strides = nullptr;
  args.block_ends = &out;
  report(run({128, 0, 256}) == GK_INVALID_VALUE, "sizes beside block_ends are refused");
}

// Python starts each packed row at a byte. C need not.
void check_packed_rows_without_gaps() {
  const std::vector<int64_t> sizes = {2, 3}, square = {2, 2}, stacked = {2, 1, 3};
  int32_t sums[4];
  const gk_tensor out = tensor_of(sums, GK_INT32, square);
  const auto gram = [&](Bytes bytes, gk_dtype dtype) {
    const gk_tensor data = tensor_of(bytes.data(), dtype, sizes);
    const gk_operand both = {sizeof both, &data, nullptr, 0, 0, nullptr, nullptr};
    const gk_gemm_args args = {sizeof args, &both,   &both,   &out, nullptr,
                               nullptr,     nullptr, nullptr, 0,    0};
    const bool ran = gk_gemm(&args, nullptr, nullptr, 0, nullptr) == GK_OK;
    return ran ? std::vector<int32_t>(sums, sums + 4) : std::vector<int32_t>();
  };
  report(gram({0x21, 0xf3, 0x70}, GK_INT4) == std::vector{14, 20, 20, 50},
         "int4 rows 1 2 3 and -1 0 7 share a byte");
  report(gram({0b11'101'011}, GK_BINARY) == std::vector{0, 2, 2, 0},
         "binary rows 1 1 0 and 1 0 1 share a byte");

  Bytes codes(3);
  float values[6];
  const gk_tensor data = tensor_of(codes.data(), GK_NF4, stacked);
  const gk_tensor floats = tensor_of(values, GK_FLOAT32, stacked);
  const gk_operand q = {sizeof q, &data, nullptr, 0, 0, nullptr, nullptr};
  const gk_dequantize_args args = {sizeof args, &q, &floats};
  report(gk_dequantize(&args, nullptr, nullptr, 0, nullptr) == GK_INVALID_VALUE &&
             strstr(gk_last_error(), "must start at a byte"),
         "a matrix that starts within a byte is refused");
}

bool messages_belong_to_their_thread() {
  gk_gemm(nullptr, nullptr, nullptr, 0, nullptr);
  const std::string mine = gk_last_error();
  std::string before, after;
  std::thread([&] {
    before = gk_last_error();
    gk_gemm_workspace_size(nullptr, nullptr, nullptr);
    after = gk_last_error();
  }).join();
  return before.empty() && !after.empty() && after != mine && mine == gk_last_error();
}

}  // namespace

int main() {
  CHECK_OPERATION(quantize, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.out, {kRows, kDepth});
  });
  CHECK_OPERATION(dequantize, {
    call.operand(args.q, {kRows, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kDepth});
  });
  CHECK_OPERATION(gemm, {
    call.operand(args.a, {kRows, kDepth});
    call.operand(args.b, {kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.bias, GK_FLOAT32, {kCols});
    call.tensor(args.c, GK_FLOAT32, {kRows, kCols});
  });
  CHECK_OPERATION(linear, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.weight, {kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.bias, GK_FLOAT32, {kCols});
  });
  CHECK_OPERATION(grouped_gemm, {
    call.operand(args.a, {kRows, kDepth});
    call.operand(args.b, {kExperts, kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.offsets, GK_INT32, {kExperts});
  });
  CHECK_OPERATION(grouped_gemm, {
    call.operand(args.a, {kRows, kDepth});
    call.operand(args.b, {kExperts, kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.row_groups, GK_INT32, {kRows});
  });
  CHECK_OPERATION(quantize_transposed, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.transposed, {kDepth, 128 * (kExperts + 1)});
    call.operand(args.out, {kRows, kDepth});
    call.tensor(args.offsets, GK_INT32, {kExperts});
    call.tensor(args.block_ends, GK_INT32, {kExperts});
  });
  CHECK_OPERATION(k_grouped_gemm, {
    call.operand(args.a, {kRows, kDepth});
    call.operand(args.b, {kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kExperts, kRows, kCols});
    call.tensor(args.block_ends, GK_INT32, {kExperts});
  });
  CHECK_OPERATION(batched_gemm, {
    call.operand(args.a, {kExperts, kRows, kDepth});
    call.operand(args.b, {kExperts, kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kExperts, kRows, kCols});
  });
  CHECK_OPERATION(quantize_gated, {
    call.tensor(args.gate, GK_FLOAT32, {kRows, kDepth});
    call.tensor(args.up, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.out, {kRows, kDepth});
    call.link(args.activation, {});
  });
  CHECK_OPERATION(quantize_norm, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.out, {kRows, kDepth});
    call.tensor(args.weight, GK_FLOAT32, {kDepth});
    call.tensor(args.bias, GK_FLOAT32, {kDepth});
    call.tensor(args.residual, GK_FLOAT32, {kRows, kDepth});
    call.tensor(args.sum, GK_FLOAT32, {kRows, kDepth});
  });
  CHECK_OPERATION(route, {
    call.tensor(args.logits, GK_FLOAT32, {kRows, kExperts});
    call.tensor(args.expert_ids, GK_INT32, {kRows, kTop});
    call.tensor(args.expert_weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.bias, GK_FLOAT32, {kExperts});
  });
  CHECK_OPERATION(moe, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.gate_up, {kExperts, 2 * kInner, kDepth});
    call.operand(args.down, {kExperts, kDepth, kInner});
    call.tensor(args.expert_ids, GK_INT32, {kRows, kTop});
    call.tensor(args.expert_weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.out, GK_FLOAT32, {kRows, kDepth});
    call.link(args.activation, {});
  });
  CHECK_OPERATION(linear, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth + 1});
    call.packed_weights(args.weight, {kCols + 1, kDepth + 1});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols + 1});
  });
  CHECK_OPERATION(moe, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.packed_weights(args.gate_up, {kExperts, 2 * kInner, kDepth});
    call.packed_weights(args.down, {kExperts, kDepth, kInner});
    call.tensor(args.expert_ids, GK_INT32, {kRows, kTop});
    call.tensor(args.expert_weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.out, GK_FLOAT32, {kRows, kDepth});
  });
  check_packed_rows_without_gaps();
  check_norm_aliases_and_blocks();
  check_custom_gate();
  check_groups_in_series();
  report(messages_belong_to_their_thread(), "each thread has a message of its own");
  report(calls_with_workspace > 0, "some call needed a workspace");
  printf("%d of %d checks hold\n", checks - failures, checks);
  return failures != 0;
}

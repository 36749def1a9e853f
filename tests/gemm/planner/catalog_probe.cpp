// Lets the tests list both catalogs, and ask which instance a forced plan gives a product.
#include <algorithm>
#include <string>
#include <string_view>

#include "core/formats.h"
#include "ops/gemm/cuda/request.h"
#include "ops/gemm/plan/catalog.h"

using namespace gk;

namespace {

std::string name_of(DType type) { return type_row(type).name; }

DType type_named(std::string_view name) {
  const auto found = std::ranges::find(kTypes, name, &TypeRow::name);
  if (found == std::end(kTypes)) throw Error(Fault::invalid_type, "no type has this name");
  return found->type;
}

// The fields of `Entry` in the tests, parted by commas.
std::string line_of(const std::string& plan, std::initializer_list<std::string> fields) {
  std::string line = plan.substr(0, plan.find(' '));
  for (const std::string& field : fields) line += "," + field;
  return line + "\n";
}

std::string hopper_line(int index) {
  const plan::Instance& instance = plan::kCatalog[index];
  const char* scales = instance.decodes()                        ? "float16"
                       : instance.scaling == plan::Scaling::fine ? "fine"
                       : instance.scaling == plan::Scaling::rows ? "rows"
                       : instance.scaling != plan::Scaling::none ? "blocks"
                                                                 : "";
  return line_of(plan::describe(plan::Plan{.choice = {.instance = index}}),
                 {name_of(instance.token_type), name_of(instance.weight_type), scales,
                  instance.gated ? "gated" : "", instance.transposed ? "transposed" : ""});
}

// Where an instance takes its types at run time, this chooses some.
std::string portable_line(int index) {
  const plan::PortableInstance& instance = plan::kPortableCatalog[index];
  const auto line = [&](DType tokens, DType weights, const std::string& scales) {
    return line_of(
        plan::describe(plan::PortablePlan{.choice = {.instance = index}}),
        {name_of(tokens), name_of(weights), scales, "", instance.transposed ? "transposed" : ""});
  };
  const DType floats = instance.token_type == DType::none ? DType::bf16 : instance.token_type;
  const std::string scale_type =
      name_of(instance.scale_type == DType::none ? DType::e8m0 : instance.scale_type);
  switch (instance.operands) {
    case plan::PortableOperands::e4m3:
      return line(DType::e4m3, DType::e4m3, "blocks");
    case plan::PortableOperands::fine_fp8:
      return line(DType::e4m3, DType::e4m3, "fine");
    case plan::PortableOperands::floats:
      return line(floats, floats, "");
    case plan::PortableOperands::integers:
      return line(DType::i8, DType::i8, "");
    case plan::PortableOperands::fine_integers:
      return line(DType::i8, DType::i8, "fine");
    case plan::PortableOperands::four_bit_levels:
      return line(floats, DType::nf4, scale_type);
    case plan::PortableOperands::four_bit_whole:
    case plan::PortableOperands::four_bit_in_f32:
    case plan::PortableOperands::any_four_bit:
      return line(floats, DType::u4, scale_type);
    case plan::PortableOperands::mxfp4:
      return line(floats, DType::e2m1, scale_type);
    case plan::PortableOperands::nvfp4:
      return line(floats, DType::nvfp4, scale_type);
    case plan::PortableOperands::int8_weights:
    case plan::PortableOperands::any_eight_bit:
      return line(floats, DType::packed_u8, scale_type);
    case plan::PortableOperands::e4m3_weights:
      return line(floats, DType::packed_e4m3, scale_type);
  }
  return line(DType::none, DType::none, "");
}

// A block of 0 stands for a whole axis.
Operand operand_of(const char* type, int rows, int cols, const char* scale_type, const int* block) {
  const auto shift = [](int size) { return size ? __builtin_ctz(size) : kWholeAxis; };
  Operand operand = {{.type = type_named(type), .rows = rows, .cols = cols}, {}};
  if (*scale_type)
    operand.scales = {nullptr, type_named(scale_type), shift(block[0]), shift(block[1]), 0, 0, 1};
  return operand;
}

std::string text;

}  // namespace

extern "C" {

// A line for each instance.
const char* catalog(int portable) {
  text.clear();
  for (int index = 0; index < (portable ? plan::kPortableCount : plan::kInstanceCount); ++index)
    text += portable ? portable_line(index) : hopper_line(index);
  return text.c_str();
}

// The index of the instance that an H100 runs for this product, with the plans of `name` forced.
// -1 if the planner lists no such plan. `types` and `blocks` are the tokens', then the weights'.
int instance_reached(const char* name, const int* mnk, const char* const* types,
                     const char* const* scale_types, const int* blocks, int gated, int transposed) {
  try {
    GemmProblem problem;
    problem.a = operand_of(types[0], mnk[0], mnk[2], scale_types[0], blocks);
    problem.b = operand_of(types[1], mnk[1], mnk[2], scale_types[1], blocks + 2);
    problem.out = {.type = problem.a.values.type,
                   .rows = mnk[0],
                   .cols = mnk[1],
                   .row_stride = mnk[1],
                   .col_stride = 1};
    std::optional<cuda::GatedHalf> half;
    if (gated) {  // as in an MoE layer, where the up half's rows follow the gate's
      half = {.up = problem.b};
      half->up.scales.first_row = problem.b.values.rows;
    }
    const bool relays = std::string_view(name).find("relayed") != std::string_view::npos;
    const plan::Request request =
        cuda::request_for(problem, half, transposed, {.batch_invariant = relays});
    const bool is_portable = std::string_view(name).starts_with(plan::kPortablePrefix);
    const auto reached = [&](auto candidates, auto parse) {
      for (const auto& candidate : candidates(request, DeviceFacts{})) {
        const std::string line = plan::describe(candidate);
        if (line.starts_with(name + std::string(" ")))
          return parse(line, request, DeviceFacts{}).choice.instance;
      }
      return -1;
    };
    return is_portable ? reached(plan::portable_candidates, plan::parse_portable_plan)
                       : reached(plan::candidates, plan::parse_plan);
  } catch (const Error&) {
    return -1;
  }
}
}

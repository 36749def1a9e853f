// gk_elementwise.
#include <string_view>
#include <vector>

#include "core/rows.h"
#include "ops/tensor/api/frame.h"

namespace gk::api::toolkit {
namespace {

struct Row {
  const char* name;
  Takes takes;
  int operands;
  std::vector<std::string> names;  // of the operands, and then of the factor if there is one
};

std::vector<std::string> names_in(const char* text) {
  std::vector<std::string> names;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    names.emplace_back(word.substr(0, word.find('=')));
    rest.remove_prefix(smaller(word.size() + 1, rest.size()));
  }
  return names;
}

const Row& row_of(gk_elementwise_op op) {
  struct Entry {
    int code;
    const char* name;
    Takes takes;
    int operands;
    const char* names;
  };
#define GK_OP_ENTRY(NAME, name, code, types, operands, names) \
  {code, #name, Takes::types, operands, names},
  static constexpr Entry kEntries[] = {GK_ELEMENTWISE_TABLE(GK_OP_ENTRY)};
#undef GK_OP_ENTRY
  static const auto& rows = *[] {  // never freed, since a thread may still call at exit
    auto* made = new std::vector<Row>(std::size(kEntries));
    for (const Entry& entry : kEntries) {
      made->at(entry.code - 1) = {entry.name, entry.takes, entry.operands, names_in(entry.names)};
    }
    return made;
  }();
  if (op < 1 || op > int(rows.size())) {
    bad_value("op is ", op, ", but must be a GK_OP_ constant, 1 to ", rows.size());
  }
  return rows[op - 1];
}

Types types_of(Takes takes) {
  if (takes == Takes::FLOATS) return kReals;
  if (takes == Takes::INTEGERS) return kWholes;
  if (takes == Takes::NUMBERS) return kReals | kWholes;
  if (takes == Takes::BITS) return kWholes | DType::boolean;
  return takes == Takes::CAST ? kStorable : kComputable;
}

gk_value read_value(const char* name, const gk_value* given) {
  const gk_value value = read_struct(name, given);
  const int set = (value.tensor != nullptr) + (value.real != nullptr) + (value.integer != nullptr);
  if (set != 1) bad_value(name, " sets ", set, " of tensor, real and integer, but must set one");
  return value;
}

Elements read_number(const char* name, const gk_value& value, DType beside_type) {
  if (value.integer) return {nullptr, DType::none, double(*value.integer), *value.integer};
  if (arithmetic_of(beside_type) == Arithmetic::i64) {
    bad_type(name, " is the float ", *value.real, ", but must be an integer beside ",
             name_of(beside_type), " tensors; or cast those to a float type");
  }
  return {nullptr, DType::none, *value.real};
}

class Elementwise final : public Operation {
 public:
  explicit Elementwise(const gk_elementwise_args& args) {
    const Row& row = row_of(args.op);
    require_unused(args.reserved);
    const gk_value* given[] = {args.a, args.b, args.c};
    if (row.operands < 3 && (args.c || given[row.operands])) {
      bad_value(args.c ? "c" : "b", " is set, but must be NULL, since ", row.name, " has ",
                row.operands, row.operands == 1 ? " operand" : " operands");
    }

    gk_value values[3] = {};
    View inputs[3];
    DType type = DType::none;  // of the first tensor, a condition aside
    for (int i = 0; i < row.operands; ++i) {
      const char* name = row.names[i].c_str();
      values[i] = read_value(name, given[i]);
      if (row.takes == Takes::SELECT && i == 0) {
        inputs[i] = reader_.required(name, values[i].tensor, DType::boolean);
      } else if (values[i].tensor) {
        const Types types = type == DType::none ? types_of(row.takes) : beside(type);
        inputs[i] = reader_.required(name, values[i].tensor, types);
        if (type == DType::none) type = inputs[i].type;
      }
    }
    const View out = reader_.required("out", args.out, result_types(row.takes, type));
    if (type == DType::none) type = type_of_numbers(row.takes, values, out);
    for (const View& input : inputs) require_broadcast(input, out);
    require_writable_in_place(out, {&inputs[0], &inputs[1], &inputs[2]});

    if (row.takes == Takes::CAST && inputs[0].present()) {
      problem_ = cast_problem(inputs[0], out);
    } else {
      Frame frame(out.shape);
      for (int i = 0; i < row.operands; ++i) {
        frame.with(i, inputs[i]);
        if (inputs[i].present()) continue;
        Elements number = read_number(row.names[i].c_str(), values[i], type);
        if (row.takes == Takes::TEST && kPlainFloats.has(type)) {
          float rounded = number.real;  // so that a bfloat16 0.1 equals 0.1, as in torch
          cpu::round_to(type, 1, &rounded);
          number.real = rounded;
        }
        frame.with_number(i, number);
      }
      const bool negates_bool = args.op == GK_OP_BITWISE_NOT && type == DType::boolean;
      const Op op = negates_bool ? Op::logical_not : Op(args.op);
      problem_ = frame.with(kOut, out).elementwise(op, row.operands, arithmetic_of(type));
    }
    problem_.factor = read_factor(row, args.factor, type);
  }

  void solve(Call& call) const override {
    if (problem_.space.count() > 0) GK_BACKEND(call, elementwise)(problem_, call);
  }

 private:
  static Types result_types(Takes takes, DType type) {
    if (takes == Takes::TEST) return DType::boolean;
    return takes == Takes::CAST || type == DType::none ? types_of(takes) : beside(type);
  }

  // Of a call whose values are all numbers.
  static DType type_of_numbers(Takes takes, const gk_value (&values)[3], const View& out) {
    if (takes != Takes::TEST && takes != Takes::CAST) return out.type;
    return values[0].real || values[1].real ? DType::f64 : DType::i64;
  }

  static Elements read_factor(const Row& row, const gk_value* given, DType type) {
    if (given == nullptr) return {nullptr, DType::none, 1, 1};
    if (int(row.names.size()) == row.operands) {
      bad_value("factor is set, but must be NULL, since ", row.name, " has none");
    }
    const char* name = row.names.back().c_str();
    const gk_value value = read_value(name, given);
    if (value.tensor) bad_type(name, " is a tensor, but must be a number");
    return read_number(name, value, type);
  }

  ElementwiseProblem problem_;
};

}  // namespace
}  // namespace gk::api::toolkit

GK_DEFINE_ENTRY_POINTS(elementwise, gk::api::toolkit::Elementwise)

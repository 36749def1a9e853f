// Plans as lines of text: an instance's name, then settings as key=value.
#include <cstdlib>
#include <string_view>

#include "core/error.h"
#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/plan.h"
#include "ops/gemm/plan/portable.h"

namespace gk::plan {
namespace {

constexpr const char* kPairings[] = {"none", "weights", "tokens"};

template <class Of>
struct Setting {
  const char* key;
  int Of::* member;
};
constexpr Setting<Choice> kSettings[] = {
    {"splits", &Choice::splits},     {"share", &Choice::share},
    {"resident", &Choice::resident}, {"slots", &Choice::slots},
    {"band", &Choice::band_tiles},   {"prefetch", &Choice::prefetch_blocks},
    {"stages", &Choice::max_stages},
};

constexpr Setting<PortableChoice> kPortableSettings[] = {
    {"warps", &PortableChoice::warps},
    {"prefetch", &PortableChoice::prefetch},
    {"stagger", &PortableChoice::stagger},
    {"splits", &PortableChoice::splits},
};

const char* name_of(DType type) {
  if (is_fp8(type)) return type == DType::e4m3 ? "e4m3" : "e5m2";
  if (is_packed(type)) return is_four_bit(type) ? "4bit" : "8bit";
  if (is_integer(type)) return type == DType::i8 ? "i8" : "u8";
  if (size_of(type) != 2) return type == DType::f32 ? "f32" : "e8m0";
  return type == DType::bf16 ? "bf16" : "f16";
}

std::string name_of(const Instance& instance) {
  constexpr const char* kScalings[] = {"", "-blocks", "-runs", "-rows", "-fine"};
  std::string name = name_of(instance.token_type);
  if (instance.weight_type != instance.token_type)
    name = name + "." + name_of(instance.weight_type);
  name += kScalings[int(instance.scaling)];
  if (instance.gated) name += "-gated";
  if (instance.transposed) name += "-transposed";
  if (instance.relays) name += "-relayed";
  if (instance.swapped) name += "-swapped";
  return name + "-" + std::to_string(instance.tokens()) + "x" + std::to_string(instance.weights()) +
         "-p" + std::to_string(instance.parts) + "f" + std::to_string(instance.in_flight);
}

std::string name_of(const PortableInstance& instance) {
  constexpr const char* kOperands[] = {"e4m3",     "fp8-fine",  "floats",      "i8.u8", "i8-fine",
                                       "4bit",     "int4",      "int4-in-f32", "mxfp4", "nvfp4",
                                       "8bit-int", "8bit-e4m3", "4bit",        "8bit"};
  std::string name = std::string(kPortablePrefix) + "-" + kOperands[int(instance.operands)];
  if (instance.transposed) name += "-transposed";
  if (size_of(instance.token_type) == 2 || instance.decodes())
    name = name + "-" + name_of(instance.token_type);
  if (instance.scale_type != DType::none)
    name = name + "-" + name_of(instance.scale_type) + "-scales";
  if (instance.groups_of_16) name += "-g16";
  if (instance.is_lean) name += "-lean";
  return name + (instance.streamed ? "-streamed-" : "-") + std::to_string(instance.tokens) + "x" +
         std::to_string(instance.weights);
}

// Removes the text up to the next `separator`, and returns it.
std::string_view next(std::string_view& text, char separator) {
  const std::string_view piece = text.substr(0, text.find(separator));
  text.remove_prefix(smaller(piece.size() + 1, text.size()));
  return piece;
}

template <class Of>
bool apply(std::string_view key, const std::string& value, const auto& settings, Of& choice) {
  if constexpr (std::is_same_v<Of, Choice>) {
    for (int pairing = 0; key == "pairing" && pairing < 3; ++pairing) {
      if (value == kPairings[pairing]) return choice.pairing = Pairing(pairing), true;
    }
  }
  for (const Setting<Of>& setting : settings) {
    if (key != setting.key) continue;
    const long number = std::strtol(value.c_str(), nullptr, 10);
    choice.*setting.member = int(number);
    return number >= 0 && number < 1 << 16;
  }
  return key == "blocks";  // follows from the rest
}

template <class Of>
Of parse_choice(std::string_view line, const auto& catalog, const auto& settings) {
  const std::string name(next(line, ' '));
  const int count = std::size(catalog);
  Of choice;
  while (choice.instance < count && name_of(catalog[choice.instance]) != name) ++choice.instance;
  if (choice.instance == count)
    throw Error(Fault::invalid_value, "plan: no kernel is named " + name);
  while (!line.empty()) {
    std::string_view value = next(line, ' ');
    const std::string key(next(value, '='));
    if (!apply(key, std::string(value), settings, choice))
      throw Error(Fault::invalid_value, "plan: bad setting " + key);
  }
  return choice;
}

std::string settings_text(const auto& choice, const auto& settings) {
  std::string text;
  for (const auto& setting : settings)
    text = text + " " + setting.key + "=" + std::to_string(choice.*setting.member);
  return text;
}

// `plan_of` gives a line's plan, if that can serve.
auto first_that_serves(const std::string& text, const auto& plan_of) {
  for (std::string_view rest = text; !rest.empty();) {
    if (const auto plan = plan_of(next(rest, ';'))) return *plan;
  }
  throw Error(Fault::invalid_value, "plan: '" + text + "' cannot serve this product");
}

}  // namespace

std::string describe(const Plan& plan) {
  Choice choice = plan.choice;
  choice.max_stages = plan.shared.stages;
  return name_of(kCatalog[choice.instance]) + " blocks=" + std::to_string(plan.blocks()) +
         " pairing=" + kPairings[int(choice.pairing)] + settings_text(choice, kSettings);
}

std::string describe(const PortablePlan& plan) {
  return name_of(kPortableCatalog[plan.choice.instance]) +
         " blocks=" + std::to_string(plan.schedule.clusters * plan.choice.splits) +
         settings_text(plan.choice, kPortableSettings);
}

Plan parse_plan(const std::string& text, const Request& request, const DeviceFacts& device) {
  return first_that_serves(text, [&](std::string_view line) -> std::optional<Plan> {
    if (line == "auto") return best_plan(request, device);
    return complete(parse_choice<Choice>(line, kCatalog, kSettings), request, device);
  });
}

PortablePlan parse_portable_plan(const std::string& text, const Request& request,
                                 const DeviceFacts& device) {
  return first_that_serves(text, [&](std::string_view line) -> std::optional<PortablePlan> {
    if (line == "auto" || line == kPortablePrefix) return best_portable_plan(request, device);
    return complete(parse_choice<PortableChoice>(line, kPortableCatalog, kPortableSettings),
                    request, device);
  });
}

}  // namespace gk::plan

// Plans as lines of text: an instance's name, then settings as key=value.
#include <cstdlib>
#include <string_view>

#include "core/error.h"
#include "plan/catalog.h"
#include "plan/plan.h"

namespace gk::plan {
namespace {

constexpr const char* kPairings[] = {"none", "weights", "tokens"};

struct Setting {
  const char* key;
  int Choice::* member;
};
constexpr Setting kSettings[] = {
    {"splits", &Choice::splits},     {"share", &Choice::share},
    {"resident", &Choice::resident}, {"slots", &Choice::slots},
    {"band", &Choice::band_tiles},   {"prefetch", &Choice::prefetch_blocks},
    {"stages", &Choice::max_stages},
};

const char* name_of(DType type) {
  if (is_fp8(type)) return type == DType::e4m3 ? "e4m3" : "e5m2";
  if (is_integer(type)) return type == DType::i8 ? "i8" : "u8";
  return type == DType::bf16 ? "bf16" : "f16";
}

std::string name_of(const Instance& instance) {
  constexpr const char* kScalings[] = {"", "-blocks", "-rows", "-fine"};
  std::string name = name_of(instance.token_type);
  if (instance.weight_type != instance.token_type)
    name = name + "." + name_of(instance.weight_type);
  name += kScalings[int(instance.scaling)];
  if (instance.gated) name += "-gated";
  if (instance.transposed) name += "-transposed";
  if (instance.swapped) name += "-swapped";
  return name + "-" + std::to_string(instance.tokens()) + "x" + std::to_string(instance.weights()) +
         "-p" + std::to_string(instance.parts) + "f" + std::to_string(instance.in_flight);
}

// Removes the text up to the next `separator`, and returns it.
std::string_view next(std::string_view& text, char separator) {
  const std::string_view piece = text.substr(0, text.find(separator));
  text.remove_prefix(smaller(piece.size() + 1, text.size()));
  return piece;
}

bool apply(std::string_view key, const std::string& value, Choice& choice) {
  for (int pairing = 0; key == "pairing" && pairing < 3; ++pairing) {
    if (value == kPairings[pairing]) return choice.pairing = Pairing(pairing), true;
  }
  for (const Setting& setting : kSettings) {
    if (key != setting.key) continue;
    const long number = std::strtol(value.c_str(), nullptr, 10);
    choice.*setting.member = int(number);
    return number >= 0 && number < 1 << 16;
  }
  return key == "blocks";  // follows from the rest
}

Choice parse_choice(std::string_view line) {
  const std::string name(next(line, ' '));
  Choice choice;
  while (choice.instance < kInstanceCount && name_of(kCatalog[choice.instance]) != name)
    ++choice.instance;
  if (choice.instance == kInstanceCount)
    throw Error(Fault::invalid_value, "plan: no kernel is named " + name);
  while (!line.empty()) {
    std::string_view value = next(line, ' ');
    const std::string key(next(value, '='));
    if (!apply(key, std::string(value), choice))
      throw Error(Fault::invalid_value, "plan: bad setting " + key);
  }
  return choice;
}

}  // namespace

std::string describe(const Plan& plan) {
  Choice choice = plan.choice;
  choice.max_stages = plan.shared.stages;
  std::string line = name_of(kCatalog[choice.instance]) +
                     " blocks=" + std::to_string(plan.blocks()) +
                     " pairing=" + kPairings[int(choice.pairing)];
  for (const Setting& setting : kSettings)
    line = line + " " + setting.key + "=" + std::to_string(choice.*setting.member);
  return line;
}

Plan parse_plan(const std::string& text, const Request& request, const DeviceFacts& device) {
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = next(rest, ';');
    if (line == "auto") return best_plan(request, device);
    if (const auto plan = complete(parse_choice(line), request, device)) return *plan;
  }
  throw Error(Fault::invalid_value, "plan: '" + text + "' cannot serve this product");
}

}  // namespace gk::plan

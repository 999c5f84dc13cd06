#include "call.hpp"

#include <array>

namespace cpu::shared_memory {
namespace {

struct ElementFacts {
  size_t size;
  const char* plural;
};

const ElementFacts& facts_of(Element element) {
  static constexpr std::array<ElementFacts, 8> kFacts{{{1, "bytes"},
                                                       {1, "8-bit integers"},
                                                       {4, "32-bit integers"},
                                                       {8, "64-bit integers"},
                                                       {2, "float16 values"},
                                                       {2, "bfloat16 values"},
                                                       {4, "float32 values"},
                                                       {8, "float64 values"}}};
  return kFacts.at(static_cast<size_t>(element));
}

}  // namespace

size_t size_of(Element element) { return facts_of(element).size; }

std::string describe(const Call& call) {
  static constexpr std::array kNames{"an all-reduce", "a broadcast", "an all-gather",
                                     "a reduce-scatter", "an all-to-all"};
  const ElementFacts& element = facts_of(call.element);
  std::string text = kNames.at(static_cast<size_t>(call.operation));
  text += " of " + std::to_string(call.bytes / element.size) + " " + element.plural;
  if (call.operation == Operation::kBroadcast) text += " from root " + std::to_string(call.root);
  return text;
}

}  // namespace cpu::shared_memory

#include "config.hpp"

#include <algorithm>
#include <array>
#include <string>

namespace llama {
namespace {

constexpr int64_t kLargestSize = 1 << 24;
constexpr int64_t kMostLayers = 4096;
constexpr int64_t kUsualWindow = 4096;

// What each family takes for a setting that is absent.
struct Family {
  std::string_view name;
  int64_t key_heads;  // 0 for as many as there are heads
  int64_t head_size;  // 0 for the width over the heads
  int64_t positions;
};
constexpr auto kFamilies = std::to_array<Family>({{"llama", 0, 0, 2048},
                                                  {"mistral", 8, 0, 131072},
                                                  {"qwen2", 32, 0, 32768},
                                                  {"qwen3", 32, 128, 32768}});

const Family& family_of(const json& settings) {
  const auto name = get<std::string>(settings, "model_type");
  const auto* found = std::ranges::find(kFamilies, name, &Family::name);
  if (found == kFamilies.end()) {
    throw std::invalid_argument("the model_type '" + name +
                                "' is not implemented; llama, mistral, qwen2 and qwen3 are");
  }
  return *found;
}

int64_t size_of(const json& settings, const char* key, std::optional<int64_t> otherwise = {},
                int64_t most = kLargestSize) {
  const auto size = otherwise ? get(settings, key, *otherwise) : get<int64_t>(settings, key);
  if (size < 1 || size > most) {
    throw std::invalid_argument(std::string("'") + key + "' must be from 1 to " +
                                std::to_string(most));
  }
  return size;
}

// Keys that transformers ignores for these families are ignored here too.
json implemented(const json& settings) {
  family_of(settings);
  const auto refuse_unless = [](const json& object, const char* key, const json& allowed) {
    if (!has(object, key) || std::ranges::find(allowed, object[key]) != allowed.end()) return;
    throw std::invalid_argument(std::string("'") + key + "': " + object[key].dump() +
                                " is not implemented");
  };
  refuse_unless(settings, "hidden_act", {"silu", "swish"});
  refuse_unless(settings, "quantization_config", json::array());
  refuse_unless(settings, "auto_map", json::array());
  refuse_unless(settings, "rope_interleaved", json::array({false}));
  refuse_unless(settings, "is_causal", json::array({true}));
  for (const json& object : {settings, rope_parameters_of(settings)}) {
    refuse_unless(object, "partial_rotary_factor", json::array({1}));
  }
  return settings;
}

std::vector<int64_t> windows_of(const json& settings, std::string_view family, int64_t layers) {
  constexpr int64_t kUsualFullLayers = 28;
  const bool is_qwen = family.starts_with("qwen");
  const bool slides = is_qwen ? get(settings, "use_sliding_window", false) : family == "mistral";
  const bool is_null = settings.contains("sliding_window") && !has(settings, "sliding_window");
  const int64_t window = slides && !is_null ? size_of(settings, "sliding_window", kUsualWindow) : 0;

  std::vector<int64_t> windows(layers, window);
  if (family != "llama" && has(settings, "layer_types")) {
    const auto kinds = get<std::vector<std::string>>(settings, "layer_types");
    if (std::ssize(kinds) != layers)
      throw std::invalid_argument("'layer_types' must have one entry per layer");
    for (int64_t i = 0; i < layers; ++i) {
      if (kinds[i] == "full_attention") {
        windows[i] = 0;
      } else if (kinds[i] != "sliding_attention") {
        throw std::invalid_argument("the layer type '" + kinds[i] + "' is not implemented");
      }
    }
  } else if (is_qwen) {
    const int64_t full = get(settings, "max_window_layers", kUsualFullLayers);
    std::fill_n(windows.begin(), std::clamp<int64_t>(full, 0, layers), 0);
  }
  return windows;
}

}  // namespace

Config::Config(const json& settings)
    : source(implemented(settings)),
      vocabulary(size_of(settings, "vocab_size")),
      width(size_of(settings, "hidden_size")),
      inner_width(size_of(settings, "intermediate_size")),
      layers(size_of(settings, "num_hidden_layers", {}, kMostLayers)),
      heads(size_of(settings, "num_attention_heads")),
      epsilon(get(settings, "rms_norm_eps", 1e-6)),
      attention_dropout(get(settings, "attention_dropout", 0.0)),
      deviation(get(settings, "initializer_range", 0.02)),
      is_tied(get(settings, "tie_word_embeddings", false)) {
  const Family& family = family_of(settings);
  const bool takes_familys = family.key_heads != 0 && !settings.contains("num_key_value_heads");
  key_heads = size_of(settings, "num_key_value_heads", takes_familys ? family.key_heads : heads);
  head_size =
      size_of(settings, "head_dim", family.head_size != 0 ? family.head_size : width / heads);
  positions = size_of(settings, "max_position_embeddings", family.positions, INT32_MAX);
  if (heads % key_heads != 0) {
    throw std::invalid_argument("'num_key_value_heads' must divide 'num_attention_heads'");
  }
  if (head_size % 2 != 0) throw std::invalid_argument("'head_dim' must be even");

  has_output_bias =
      (family.name == "llama" || family.name == "qwen3") && get(settings, "attention_bias", false);
  has_query_bias = has_output_bias || family.name == "qwen2";
  has_mlp_bias = family.name == "llama" && get(settings, "mlp_bias", false);
  has_head_norms = family.name == "qwen3";
  if (const auto token = get<int64_t>(settings, "pad_token_id", vocabulary);
      -vocabulary <= token && token < vocabulary) {
    padding_token = token < 0 ? token + vocabulary : token;
  }
  windows = windows_of(settings, family.name, layers);
  rope = make_rope(rope_parameters_of(settings), head_size, positions);
}

int64_t Config::layer_weights() const {
  return layers * width * (2 * (heads + key_heads) * head_size + 3 * inner_width);
}

}  // namespace llama

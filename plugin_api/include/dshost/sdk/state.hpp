// A plugin's state in a checkpoint, as plain values. dshost/sdk/tensor.hpp adds tensors.
#pragma once

#include <dshost/callback.h>

#include <cstring>
#include <dshost/sdk/host.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace dshost {

// Wraps the state of a DSH_EVENT_SAVE or DSH_EVENT_LOAD.
class State {
 public:
  State(Host host, const dsh_event& event, int32_t scope = DSH_STATE_SHARED)
      : host_(host), table_(event.state), scope_(scope) {}

  // Model::saved_state makes one of these.
  State(Host host, const dsh_state& table)
      : host_(host), table_(&table), scope_(DSH_STATE_SHARED) {}

  // Saves a copy of the bytes under a key that is private to this plugin.
  void put_bytes(const char* key, std::string_view bytes) const {
    host_.check(table_->put_bytes(table_, scope_, key, bytes.data(), bytes.size()));
  }

  // The bytes, which last until the event ends, or nothing if the key was not saved.
  [[nodiscard]] std::optional<std::string_view> get_bytes(const char* key) const {
    const void* data = nullptr;
    uint64_t length = 0;
    host_.check(table_->get_bytes(table_, scope_, key, &data, &length));
    if (data == nullptr) return std::nullopt;
    return std::string_view(static_cast<const char*>(data), length);
  }

  // Saves a list of numbers, or one number.
  template <class T>
    requires std::is_arithmetic_v<T>
  void put(const char* key, const std::vector<T>& values) const {
    put_bytes(key, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
  }

  template <class T>
    requires std::is_arithmetic_v<T>
  void put(const char* key, T value) const {
    put_bytes(key, {reinterpret_cast<const char*>(&value), sizeof value});
  }

  // Each `get` leaves its target alone, and returns false, if the checkpoint lacks the key.
  template <class T>
    requires std::is_arithmetic_v<T>
  bool get(const char* key, std::vector<T>& values) const {
    const auto bytes = get_bytes(key);
    if (!bytes) return false;
    values.resize(bytes->size() / sizeof(T));
    copy_exactly(key, *bytes, values.data(), values.size() * sizeof(T));
    return true;
  }

  template <class T>
    requires std::is_arithmetic_v<T>
  bool get(const char* key, T& value) const {
    const auto bytes = get_bytes(key);
    if (bytes) copy_exactly(key, *bytes, &value, sizeof value);
    return bytes.has_value();
  }

  // Adds the file files/NAME to the checkpoint, for other programs to read.
  void attach(const char* name, std::string_view bytes) const {
    host_.check(table_->attach(table_, name, bytes.data(), bytes.size()));
  }

  [[nodiscard]] const Host& host() const { return host_; }
  [[nodiscard]] const dsh_state& table() const { return *table_; }
  [[nodiscard]] int32_t scope() const { return scope_; }

 private:
  static void copy_exactly(const char* key, std::string_view bytes, void* target, size_t length) {
    if (bytes.size() != length) {
      throw std::runtime_error(std::string("the saved state '") + key +
                               "' was written as another type than it is now read as");
    }
    if (length > 0) std::memcpy(target, bytes.data(), length);
  }

  Host host_;
  const dsh_state* table_;
  int32_t scope_;
};

}  // namespace dshost

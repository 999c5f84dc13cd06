// The host's table, in C++: options, messages, services, and errors as exceptions.
#pragma once

#include <dshost/plugin.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace dshost {

// Throw it if the user must change the command. The exit status is then 2, and 1 for any other
// exception.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A plugin's way to its options, the log and the services. It is cheap to copy.
class Host {
 public:
  explicit Host(const dsh_host* table) : table_(table) {}

  // One of this plugin's options. Use std::optional<T> for an option without a default.
  template <class T>
  [[nodiscard]] T option(const char* name) const {
    return read<T>(table_->option, name);
  }

  // Any setting of the run, by its full name, such as "max-steps".
  template <class T>
  [[nodiscard]] T setting(const char* name) const {
    return read<T>(table_->setting, name);
  }

  // Debug messages, and info from ranks other than 0, go only to the rank's log file.
  void debug(const std::string& message) const { log(DSH_LOG_DEBUG, message); }
  void info(const std::string& message) const { log(DSH_LOG_INFO, message); }
  void warn(const std::string& message) const { log(DSH_LOG_WARNING, message); }

  // A service by its id, such as DSH_CHECKPOINTS, or nullptr if this run has none.
  template <class Table>
  [[nodiscard]] const Table* find_service(const char* id) const {
    return static_cast<const Table*>(table_->get_service(table_, id));
  }

  // The same, but it throws if there is none.
  template <class Table>
  [[nodiscard]] const Table& service(const char* id) const {
    const auto* found = find_service<Table>(id);
    if (found == nullptr) {
      throw std::runtime_error(std::string("the service ") + id + " is not available here");
    }
    return *found;
  }

  // Throws the error, if any, that a service's function returned.
  void check(dsh_error* error) const {
    if (error == nullptr) return;
    const std::string message = table_->error_message(error);
    const bool usage = table_->error_kind(error) == DSH_ERROR_USAGE;
    table_->free_error(error);
    if (usage) throw UsageError(message);
    throw std::runtime_error(message);
  }

  // Runs `body` and turns an exception into an error that can cross the ABI.
  template <class Body>
  [[nodiscard]] dsh_error* guard(const Body& body) const noexcept {
    try {
      body();
      return nullptr;
    } catch (const UsageError& error) {
      return table_->make_error(DSH_ERROR_USAGE, error.what());
    } catch (const std::exception& error) {
      return table_->make_error(DSH_ERROR_FAILURE, error.what());
    } catch (...) {
      return table_->make_error(DSH_ERROR_FAILURE, "threw something that is not a std::exception");
    }
  }

  [[nodiscard]] const dsh_host& table() const { return *table_; }

 private:
  using Reader = decltype(dsh_host::option);

  template <class T>
  static constexpr bool kIsOptional = requires(T value) { value.has_value(); };

  void log(int32_t level, const std::string& message) const {
    table_->log(table_, level, message.c_str());
  }

  template <class T>
  T read(Reader reader, const char* name) const {
    dsh_option value{.size = DSH_OPTION_SIZE};
    check(reader(table_, name, &value));
    if constexpr (kIsOptional<T>) {
      return value.is_set != 0 ? T(convert<typename T::value_type>(value)) : std::nullopt;
    } else {
      if (value.is_set == 0) throw UsageError(std::string("option '") + name + "' needs a value");
      return convert<T>(value);
    }
  }

  template <class T>
  static T convert(const dsh_option& value) {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(value.integer);
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(value.real);
    } else {
      return T(value.text);
    }
  }

  const dsh_host* table_;
};

}  // namespace dshost

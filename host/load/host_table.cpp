#include "host/load/host_table.hpp"

#include <algorithm>
#include <cstring>

struct dsh_error {
  int32_t kind;
  std::string message;
};

namespace dshost::host {
namespace {

const char* or_empty(const char* text) { return text == nullptr ? "" : text; }

dsh_error* new_error(int32_t kind, const char* message) {
  return new dsh_error{kind == DSH_ERROR_USAGE ? kind : DSH_ERROR_FAILURE, or_empty(message)};
}

// The caller's struct may be older and shorter than this one.
void fill(dsh_option* value, const Setting& setting) {
  dsh_option out{
      .size = value->size, .is_set = is_set(setting.value) ? 1 : 0, .text = setting.text.c_str()};
  if (const auto* flag = std::get_if<bool>(&setting.value)) out.integer = *flag ? 1 : 0;
  if (const auto* real = std::get_if<double>(&setting.value)) out.real = *real;
  if (const auto* integer = std::get_if<int64_t>(&setting.value)) {
    out.integer = *integer;
    out.real = static_cast<double>(*integer);
  }
  std::memcpy(value, &out, std::min(value->size, DSH_OPTION_SIZE));
}

}  // namespace

HostTable::HostTable(const HostContext& context, std::string name, std::string scope)
    : dsh_host{.size = DSH_HOST_SIZE},
      context_(context),
      name_(std::move(name)),
      scope_(std::move(scope)) {
  make_error = new_error;
  error_kind = [](const dsh_error* error) { return error->kind; };
  error_message = [](const dsh_error* error) { return error->message.c_str(); };
  free_error = [](dsh_error* error) { delete error; };
  log = [](const dsh_host* table, int32_t level, const char* message) noexcept {
    of(table).context_.log.write(level, of(table).name_, or_empty(message));
  };
  option = [](const dsh_host* table, const char* key, dsh_option* value) noexcept {
    return of(table).read(scoped(of(table).scope_, or_empty(key)), value);
  };
  setting = [](const dsh_host* table, const char* key, dsh_option* value) noexcept {
    return of(table).read(or_empty(key), value);
  };
  settings_json = [](const dsh_host* table) { return of(table).context_.config_json.c_str(); };
  get_service = [](const dsh_host* table, const char* id) -> const void* {
    const auto& services = of(table).context_.services;
    const auto found = services.find(std::string_view(or_empty(id)));
    return found == services.end() ? nullptr : found->second;
  };
}

dsh_error* HostTable::read(const std::string& name, dsh_option* value) const {
  if (value == nullptr || value->size < DSH_SIZE_TO(dsh_option, text)) {
    return new_error(DSH_ERROR_FAILURE, "set dsh_option's size to DSH_OPTION_SIZE before the call");
  }
  const Setting* found = context_.settings.find(name);
  const bool is_own = canonical(name).starts_with(canonical(scope_) + ".");
  if (found == nullptr || (found->option.secret && !is_own)) {
    return new dsh_error{DSH_ERROR_FAILURE, "this run has no setting " + quote(name)};
  }
  fill(value, *found);
  return nullptr;
}

}  // namespace dshost::host

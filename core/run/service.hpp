// Lets a C++ object stand behind one of the ABI's tables.
#pragma once

#include <dshost/sdk/host.hpp>

#include "core/job/services.hpp"

namespace dshost {

// The ABI passes a table back as the first argument of its functions, which leads to the owner.
template <class Table, class Owner>
struct Service : Table {
  Service(Owner& owner, Host host, const Table& table)
      : Table(table), owner_(&owner), host_(host) {}

  // From now on plugins can look it up, so it must not move.
  void offer(Services& services, const char* id) const {
    services[id] = static_cast<const Table*>(this);
  }

  static Owner& owner(const Table* table) { return *static_cast<const Service*>(table)->owner_; }

  // A table entry that calls the method and returns what it throws as an error.
  template <auto Method, class... Arguments>
  static dsh_error* serve(const Table* table, Arguments... arguments) noexcept {
    return static_cast<const Service*>(table)->host_.guard(
        [&] { (owner(table).*Method)(arguments...); });
  }

 private:
  Owner* owner_;
  Host host_;
};

}  // namespace dshost

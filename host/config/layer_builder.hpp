// Flattens a config file into a layer. The rules that hold in every format are here.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "host/config/layers.hpp"

namespace dshost::host {

inline constexpr size_t kMostKeys = 4096;
inline constexpr size_t kLongestKey = 200;
inline constexpr size_t kDeepestNesting = 8;

// A reader calls it in the order of the text. The whole file is the outermost section.
class LayerBuilder {
 public:
  explicit LayerBuilder(Layer& layer) : layer_(layer) {}

  // The line of what follows, from 1.
  void move_to(size_t line) { line_ = line; }

  void open_section();
  void close_section();
  void key(const std::string& name);
  // The same, but a list's name may come again, since a table has no other way to write one.
  void row_key(const std::string& name);
  void open_list();
  void close_list() { in_list_ = false; }
  void value(const std::string& text, Form form);

  // The last key, with its sections; empty before the first.
  const std::string& full_key() const { return key_; }
  bool wants_list() const { return list() != nullptr; }

  // "FILE:LINE: problem", and the same with the last key before the problem.
  [[noreturn]] void fail(const std::string& problem) const;
  [[noreturn]] void refuse_key(const std::string& problem) const;

 private:
  using Lines = std::map<std::string, size_t>;  // by canonical key
  struct Section {
    std::string prefix;
    Lines keys;
  };

  void claim(Lines& claimed, const std::string& name) const;
  void claim_setting();
  Names* list() const;
  std::string place() const;

  Layer& layer_;
  std::vector<Section> sections_;
  Lines settings_;
  std::string key_;
  size_t line_ = 1;
  size_t key_count_ = 0;
  size_t value_bytes_ = 0;
  bool in_list_ = false;
};

}  // namespace dshost::host

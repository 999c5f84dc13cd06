#include "core/store/tensor_set.hpp"

#include <algorithm>
#include <charconv>
#include <dshost/sdk/safetensors.hpp>

#include "core/store/tensor_writer.hpp"

namespace dshost::store {
namespace {

using safetensors::FormatError;

// Where a stored tensor belongs.
struct Placement {
  std::string name;
  std::vector<int64_t> shape;
  int64_t offset = 0;  // in elements
};

Placement place(const safetensors::File& file, const std::string& stored_name) {
  const safetensors::Tensor& stored = file.tensors().at(stored_name);
  const auto whole_shape = file.metadata().find(std::string(kWholeShapePrefix) + stored_name);
  if (whole_shape == file.metadata().end()) return {stored_name, stored.shape};

  const size_t mark = stored_name.rfind('@');
  if (mark == std::string::npos) throw FormatError("it is a piece, but has no offset");
  Placement placement{
      stored_name.substr(0, mark),
      safetensors::parse_sizes(safetensors::parse_json(whole_shape->second, 1), "whole shape")};
  const char* end = stored_name.data() + stored_name.size();
  const auto parsed = std::from_chars(stored_name.data() + mark + 1, end, placement.offset);
  const int64_t room =
      safetensors::count_elements(placement.shape) - safetensors::count_elements(stored.shape);
  if (parsed.ec != std::errc{} || parsed.ptr != end || placement.offset < 0 ||
      placement.offset > room) {
    throw FormatError("it lies outside its whole shape");
  }
  return placement;
}

}  // namespace

struct TensorSet::Index {
  // A tensor's bytes, by the position of the first of each run. No two runs overlap.
  using Runs = std::map<int64_t, std::span<const std::byte>>;

  std::vector<MappedFile> mappings;
  std::map<std::string, TensorInfo> tensors;
  std::map<std::string, Runs> runs;

  void add(const Placement& placement, const safetensors::Tensor& stored) {
    const TensorInfo& info =
        tensors.try_emplace(placement.name, TensorInfo{stored.dtype, placement.shape})
            .first->second;
    if (info.dtype != stored.dtype || info.shape != placement.shape) {
      throw FormatError("another piece of it has a different type or shape");
    }
    Runs& known = runs[placement.name];
    if (stored.data.empty()) return;

    const int64_t start = placement.offset * safetensors::dtype_size(stored.dtype);
    const auto after = known.lower_bound(start + std::ssize(stored.data));
    if (after != known.begin()) {
      const auto& [other_start, other] = *std::prev(after);
      if (other_start + std::ssize(other) > start) throw FormatError("it is stored twice");
    }
    known.emplace_hint(after, start, stored.data);
  }

  // Callers allocate by the shapes, so a shape that the files cannot fill is refused at once.
  void check_complete(const std::filesystem::path& folder) const {
    for (const auto& [name, info] : tensors) {
      int64_t missing =
          safetensors::count_elements(info.shape) * safetensors::dtype_size(info.dtype);
      for (const auto& [start, run] : runs.at(name)) missing -= std::ssize(run);
      if (missing != 0) {
        throw std::runtime_error("pieces of tensor '" + name + "' are missing from the files " +
                                 "read in " + folder.string() +
                                 ": name the whole checkpoint, not one of its files");
      }
    }
  }
};

TensorSet::TensorSet(const std::vector<std::filesystem::path>& files,
                     std::shared_ptr<const void> lock)
    : lock_(std::move(lock)) {
  if (files.empty()) return;
  auto index = std::make_shared<Index>();
  for (const auto& path : files) {
    const safetensors::File file(path);
    index->mappings.push_back(file.mapping());
    for (const auto& [name, stored] : file.tensors()) {
      try {
        index->add(place(file, name), stored);
      } catch (const FormatError& error) {
        throw std::runtime_error(path.string() + ": tensor '" + name + "': " + error.what());
      }
    }
  }
  index->check_complete(std::filesystem::absolute(files.front()).parent_path());
  index_ = std::move(index);
}

const std::map<std::string, TensorInfo>& TensorSet::tensors() const {
  static const std::map<std::string, TensorInfo> kNone;
  return index_ ? index_->tensors : kNone;
}

TensorSet TensorSet::with(const TensorSet& other,
                          const std::map<std::string, std::string>& names) const {
  if (names.empty()) return *this;
  auto index = index_ ? std::make_shared<Index>(*index_) : std::make_shared<Index>();
  std::ranges::copy(other.index_->mappings, std::back_inserter(index->mappings));
  for (const auto& [theirs, ours] : names) {
    index->tensors[ours] = other.tensors().at(theirs);
    index->runs[ours] = other.index_->runs.at(theirs);
  }
  TensorSet both;
  both.index_ = std::move(index);
  both.lock_ = std::make_shared<std::pair<decltype(lock_), decltype(lock_)>>(lock_, other.lock_);
  return both;
}

void TensorSet::read(const std::string& name, int64_t offset, std::span<std::byte> target) const {
  const auto found = tensors().find(name);
  if (found == tensors().end()) throw std::runtime_error("there is no tensor '" + name + "'");
  const int64_t width = safetensors::dtype_size(found->second.dtype);
  const int64_t total = safetensors::count_elements(found->second.shape);
  if (offset < 0 || offset > total || std::ssize(target) > (total - offset) * width) {
    throw std::runtime_error("a read goes past the end of tensor '" + name + "', of shape " +
                             safetensors::shape_text(found->second.shape));
  }

  const Index::Runs& runs = index_->runs.at(name);
  for (int64_t position = offset * width; !target.empty();) {
    const auto& [start, run] = *std::prev(runs.upper_bound(position));
    const auto source = run.subspan(position - start);
    const size_t count = std::min(source.size(), target.size());
    std::copy_n(source.begin(), count, target.begin());
    target = target.subspan(count);
    position += static_cast<int64_t>(count);
  }
}

}  // namespace dshost::store

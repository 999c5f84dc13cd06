// A scratch folder, and small checkpoints to put in it.
#pragma once

#include <dshost/run.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <iterator>

#include "core/store/checkpoint_store.hpp"
#include "core/store/layout.hpp"

namespace dshost::store {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

inline std::string slurp(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void spill(const fs::path& path, const std::string& contents) {
  std::ofstream(path, std::ios::binary) << contents;
}

// What `body` throws, or "nothing thrown".
template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "nothing thrown";
}

template <class T>
Piece piece_of(const std::string& name, const char* dtype, std::vector<int64_t> shape,
               int64_t offset, const std::vector<T>& values) {
  const auto owner = std::make_shared<std::vector<T>>(values);
  return {name, dtype, std::move(shape), offset, std::ssize(values), [owner] {
            return Bytes{std::as_bytes(std::span(*owner)), owner};
          }};
}

inline Piece floats(const std::string& name, std::vector<int64_t> shape, int64_t offset,
                    const std::vector<float>& values) {
  return piece_of(name, "F32", std::move(shape), offset, values);
}

inline std::vector<float> read_floats(const TensorSet& set, const std::string& name, int64_t offset,
                                      size_t count) {
  std::vector<float> values(count);
  set.read(name, offset, std::as_writable_bytes(std::span(values)));
  return values;
}

inline CheckpointInfo info_of(int64_t step, uint32_t reasons = DSH_REQUEST_SAVE) {
  return {.run_id = "run",
          .step = step,
          .epoch = 1,
          .world_size = 2,
          .reasons = reasons,
          .metrics = {{"val/loss", 0.1}},
          .settings = {{"seed", 3}},
          .loop = {{"cursor", 64}}};
}

class StoreTest : public testing::Test {
 protected:
  ~StoreTest() override { fs::remove_all(scratch); }

  // Two ranks each write half of "w", which is {first, 2, 3, 4}.
  void save(const CheckpointInfo& info, float first = 1) const {
    Snapshot leader{{{"model", {floats("w", {2, 2}, 0, {first, 2})}}}, {{"vocab.txt", "a b c"}}};
    Snapshot other{{{"model", {floats("w", {2, 2}, 2, {3, 4})}}}};
    store.commit(info, {store.stage(info.step, 0, std::move(leader)),
                        store.stage(info.step, 1, std::move(other))});
  }
  void save(int64_t step) const { save(info_of(step)); }

  std::optional<Checkpoint> newest() {
    return store.newest_resumable([&](const std::string& text) { warnings.push_back(text); });
  }

  [[nodiscard]] std::vector<std::string> names() const { return list_names(folder); }
  [[nodiscard]] std::string last() const { return fs::read_symlink(folder / "last"); }

  const fs::path scratch = make_scratch();
  const fs::path folder = scratch / "run" / "checkpoints";
  const CheckpointStore store{folder};
  std::vector<std::string> warnings;

 private:
  static fs::path make_scratch() {
    std::string path = fs::temp_directory_path() / "dshost-store-XXXXXX";
    if (::mkdtemp(path.data()) == nullptr) throw std::runtime_error("cannot make " + path);
    return fs::canonical(path);
  }
};

}  // namespace dshost::store

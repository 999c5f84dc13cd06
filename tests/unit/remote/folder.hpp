#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

class InFolder : public testing::Test {
 protected:
  ~InFolder() override { std::filesystem::remove_all(root); }

  const std::filesystem::path root = [] {
    std::string pattern = testing::TempDir() + "dshost-remote-XXXXXX";
    return std::string(::mkdtemp(pattern.data()));
  }();
};

#pragma once

#include <gmock/gmock.h>

#include "host/base/error.hpp"

#define EXPECT_REFUSED(statement, words) \
  EXPECT_THAT([&] { statement; },        \
              testing::ThrowsMessage<dshost::UsageError>(testing::HasSubstr(words)))

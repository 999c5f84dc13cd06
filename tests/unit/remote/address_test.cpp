#include <gmock/gmock.h>

#include "host/base/error.hpp"
#include "host/registry/option.hpp"

namespace dshost::host {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const Option kOption{.type = OptionType::kAddress, .credentials = "Set TOKEN"};

TEST(Address, APathIsMadeAbsoluteAndARemoteIsKept) {
  EXPECT_EQ(to_text(parse_value(kOption, "copies", "/home")), "/home/copies");
  EXPECT_EQ(to_text(parse_value(kOption, "./a:b", "/home")), "/home/a:b");
  for (const char* remote :
       {"store:", "store:a/me@b,pass=1", "https://host:1/path", ":s3,env_auth,region=x:bucket",
        "box,key_file=/a/b:c", ":webdav,url='http://host/a,b:c',vendor=other:folder"}) {
    EXPECT_EQ(to_text(parse_value(kOption, remote, "/home")), remote);
  }
}

TEST(Address, CredentialsAreRefusedWithAdviceAndNotRepeated) {
  for (const char* address :
       {"http://me:hunter2@host", "http://me:hun/hunter2@host", "https://host/?sig=hunter2",
        ":s3,secret_access_key=hunter2:b", "box,pass=a/hunter2:", "box,user='a:b',pass=hunter2:",
        ":webdav,url='http://me:hunter2@host':", ":x,new_kind=hunter2:",
        R"(:alias,remote=":sftp,pass=hunter2:":)"}) {
    EXPECT_THAT([&] { parse_value(kOption, address); },
                testing::ThrowsMessage<UsageError>(
                    AllOf(HasSubstr("Set TOKEN"), Not(HasSubstr("hunter2")))))
        << address;
  }
}

}  // namespace
}  // namespace dshost::host

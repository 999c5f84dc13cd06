"""rhel9.py can fail. test_wheel.py and test_packages.py hold the packages to it."""

import shutil
import subprocess

import rhel9

PLAINLY_BUILT = """
#include <curl/curl.h>
#include <stdlib.h>
#include <yaml.h>

#include <condition_variable>

void wait(std::condition_variable& changed, std::unique_lock<std::mutex>& lock) {
  changed.wait(lock);
}
int main() { return curl_easy_init() && yaml_get_version_string() && arc4random(); }
"""


def test_what_a_plain_build_on_debian_needs_beyond_rhel9_is_found(tmp_path):
    (tmp_path / "plain.cpp").write_text(PLAINLY_BUILT)
    subprocess.run(["c++", "plain.cpp", "-oplain", "-lcurl", "-lyaml"], cwd=tmp_path, check=True)
    zlib = subprocess.check_output(["c++", "-print-file-name=libz.so.1"], text=True)
    shutil.copy(zlib.strip(), tmp_path)
    assert rhel9.faults_of(tmp_path) == {
        "plain needs GLIBC_2.36",
        "plain needs GLIBCXX_3.4.30",
        "plain needs CURL_OPENSSL_4",
        "plain needs libyaml-0.so.2",
        "it carries libz.so.1",
    }

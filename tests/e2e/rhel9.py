"""What RHEL 9 offers to a binary, and what the files of a package ask for beyond that."""

import re
import subprocess

GLIBC = {"GLIBC": "2.34"}
# The newest symbol versions of each library. RHEL 9.0 has glibc 2.34, GCC 11's runtime,
# OpenSSL 3.0.1, zlib 1.2.11, and a libcurl without symbol versions.
NEWEST = {
    "ld-linux-x86-64.so.2": GLIBC,
    "libc.so.6": GLIBC,
    "libdl.so.2": GLIBC,
    "libm.so.6": GLIBC,
    "libpthread.so.0": GLIBC,
    "librt.so.1": GLIBC,
    "libutil.so.1": GLIBC,
    "libstdc++.so.6": {"GLIBCXX": "3.4.29", "CXXABI": "1.3.13"},
    "libgcc_s.so.1": {"GCC": "7.0.0"},
    "libcrypto.so.3": {"OPENSSL": "3.0.1"},
    "libz.so.1": {"ZLIB": "1.2.9"},
    "libcurl.so.4": {},
}
# These come with the user's LibTorch, where a package does not hold them.
LIBTORCH = re.compile(r"lib(torch|c10)(_\w+)?\.so|libgomp\.so\.1|libcudart\.so\.\d+")


def offers(library, version=""):
    """Without a version, whether RHEL 9 has the library at all."""
    if library not in NEWEST:
        return False
    numbered = re.fullmatch(r"([A-Z]+)_([\d.]+)", version)
    if not numbered or numbered[1] not in NEWEST[library]:
        return not version
    asked, newest = (
        list(map(int, text.split("."))) for text in (numbered[2], NEWEST[library][numbered[1]])
    )
    return asked <= newest


def binaries_in(folder):
    def is_elf(path):
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return [path for path in folder.rglob("*") if path.is_file() and is_elf(path)]


def needs_of(binary):
    """Pairs of a library and a symbol version, which is empty for the library itself."""
    headers = subprocess.check_output(["objdump", "-p", binary], text=True, env={"LC_ALL": "C"})
    needs = {(library, "") for library in re.findall(r"NEEDED +(\S+)", headers)}
    for library, lines in re.findall(r"required from (\S+):\n((?: +0x.*\n)+)", headers):
        needs |= {(library, line.split()[-1]) for line in lines.splitlines()}
    return needs


def faults_of(folder):
    """What keeps the binaries under the folder from running on RHEL 9 with its own libraries."""
    binaries = binaries_in(folder)
    assert binaries
    own = {binary.name for binary in binaries}
    faults = {f"it carries {library}" for library in own & NEWEST.keys()}
    for binary in binaries:
        for library, version in needs_of(binary):
            if not (library in own or LIBTORCH.fullmatch(library) or offers(library, version)):
                faults.add(f"{binary.name} needs {version or library}")
    return faults


def unmet_requirements(rpm):
    """Among the libraries that an .rpm requires."""
    requires = subprocess.check_output(["rpm", "-qp", "--requires", rpm], text=True)
    libraries = re.findall(r"^(\S+?)\((\S*)\)\(64bit\)$", requires, re.MULTILINE)
    return {version or library for library, version in libraries if not offers(library, version)}

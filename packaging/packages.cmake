# What goes into which package. CPack reads this once for each generator.
include(${CMAKE_CURRENT_LIST_DIR}/system_libraries.cmake)

set(version ${CPACK_PACKAGE_VERSION})
set(CPACK_PACKAGE_CONTACT "The dshost maintainers")
set(CPACK_PACKAGE_VENDOR "${CPACK_PACKAGE_CONTACT}")
set(CPACK_STRIP_FILES ON)
set(CPACK_COMPONENTS_ALL runtime dev headers libtorch ${CPACK_DSHOST_CUDA})

if(CPACK_GENERATOR STREQUAL "TZST")
  list(APPEND CPACK_COMPONENTS_ALL carried module)
  set(CPACK_ARCHIVE_COMPONENT_INSTALL ON)
  set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
  set(CPACK_COMPONENT_INCLUDE_TOPLEVEL_DIRECTORY ON)
  cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
  set(CPACK_PACKAGE_FILE_NAME dshost-${version}-linux-${processor})
  return()
endif()

set(CPACK_SET_DESTDIR ON)
set(CPACK_INSTALL_PREFIX /usr)

# package(GROUP NAME SUMMARY DESCRIPTION COMPONENT...)
macro(package group name summary description)
  string(TOUPPER ${group} GROUP)
  foreach(component ${ARGN})
    string(TOUPPER ${component} component)
    set(CPACK_COMPONENT_${component}_GROUP ${group})
  endforeach()
  set(CPACK_DEBIAN_${GROUP}_PACKAGE_NAME ${name})
  set(CPACK_DEBIAN_${GROUP}_DESCRIPTION "${summary}\n${description}")
  set(CPACK_RPM_${GROUP}_PACKAGE_NAME ${name})
  set(CPACK_RPM_${GROUP}_PACKAGE_SUMMARY "${summary}")
  set(CPACK_RPM_${GROUP}_PACKAGE_DESCRIPTION "${description}")
endmacro()

set(link /etc/dshost/libtorch)
package(main dshost "${CPACK_PACKAGE_DESCRIPTION_SUMMARY}"
  "The program and its plugins. It needs LibTorch ${CPACK_DSHOST_LIBTORCH}: install dshost-libtorch,
or make ${link} a link to one."
  runtime carried)
package(sdk dshost-dev "Headers and build files for dshost's plugins"
  "The plugin API, its CMake and pkg-config files, and LibTorch's headers."
  dev headers)
package(torch dshost-libtorch "LibTorch ${CPACK_DSHOST_LIBTORCH} for dshost, without its CUDA half"
  "From the official wheel. It is unused while ${link} exists."
  libtorch)
package(gpu dshost-cuda "The dshost plugin for NVIDIA GPUs"
  "It needs NVIDIA's driver, and ${link} as a link to a
LibTorch ${CPACK_DSHOST_LIBTORCH} with CUDA."
  cuda)
# Or else CPack would begin every package's description with it.
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "")

if(CPACK_GENERATOR STREQUAL "DEB")
  set(CPACK_DEB_COMPONENT_INSTALL ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_COMPRESSION_TYPE zstd)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS "dshost (= ${version})")

  set(CPACK_DEBIAN_MAIN_PACKAGE_DEPENDS ${CPACK_DSHOST_ONEDNN})
  set(CPACK_DEBIAN_MAIN_PACKAGE_RECOMMENDS
    "dshost-libtorch (= ${version}), ca-certificates, dataset-fashion-mnist")
  set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "dshost-cuda, dshost-dev, bash-completion, rclone")
  set(CPACK_DEBIAN_MAIN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_LIST_DIR}/conffiles)

  set(CPACK_DEBIAN_SDK_PACKAGE_SHLIBDEPS OFF)
  # Few of the SDK's headers include the last four.
  set(CPACK_DEBIAN_SDK_PACKAGE_RECOMMENDS
    "g++, cmake, make, pkgconf, libboost-dev, libgloo-dev, libzip-dev, nlohmann-json3-dev")
else()
  # No system that uses RPM has Debian's versions of Boost, libzip and the rest.
  list(APPEND CPACK_COMPONENTS_ALL carried)
  set(CPACK_RPM_COMPONENT_INSTALL ON)
  set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
  set(CPACK_RPM_PACKAGE_RELOCATABLE OFF)
  set(CPACK_PACKAGE_RELOCATABLE OFF)
  set(CPACK_RPM_PACKAGE_GROUP Applications/Engineering)
  set(CPACK_RPM_PACKAGE_LICENSE "Apache-2.0, and for libraries those in /usr/share/doc/dshost*")
  set(CPACK_RPM_PACKAGE_REQUIRES "dshost = ${version}")
  set(CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION /usr/lib/cmake /usr/share/pkgconfig
    /usr/share/man /usr/share/man/man1
    /usr/share/bash-completion /usr/share/bash-completion/completions)
  # Private libraries are neither offered to other packages nor asked of them, and stay unchanged.
  # Only dshost-srun is a script, and it runs outside the container that may hold this package.
  set(CPACK_RPM_SPEC_MORE_DEFINE "
%define __elf_requires /bin/sh -c \"%{_rpmconfigdir}/elfdeps --requires | grep -E '${DSHOST_SYSTEM_LIBRARIES}'\"
%define __elf_provides %{nil}
%define __elf_flags %{nil}
%define __script_requires %{nil}
%define __os_install_post %{nil}
%define _buildhost localhost
%define _build_id_links none
%define _binary_payload w3.zstdio")

  set(CPACK_RPM_MAIN_PACKAGE_REQUIRES "")
  set(CPACK_RPM_MAIN_USER_FILELIST "%config(noreplace) /etc/dshost/defaults.yaml")
  set(CPACK_RPM_SDK_PACKAGE_NAME dshost-devel)
  set(CPACK_RPM_SDK_PACKAGE_AUTOREQ no)
endif()

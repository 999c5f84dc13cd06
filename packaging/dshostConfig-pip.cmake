# pip puts this in the environment's share/cmake/dshost. The real file lies within the Python package.
file(GLOB _dshost_configs
  "${CMAKE_CURRENT_LIST_DIR}/../../../lib*/python3*/*-packages/dshost/_runtime/lib/cmake/dshost/dshostConfig.cmake")
list(GET _dshost_configs 0 _dshost_config)
include("${_dshost_config}")

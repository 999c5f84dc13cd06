target_sources(dshost_host PRIVATE
  agreement.cpp check.cpp comparison.cpp file_checks.cpp linkage.cpp probe.cpp run_checks.cpp
  setup.cpp trials.cpp)

# These lie among the plugins, under a suffix that keeps them out of every listing.
dshost_add_plugin(check-subject LIBTORCH SOURCES subject.cpp)
dshost_add_plugin(check-inspector SOURCES inspector.cpp LIBRARIES ${CMAKE_DL_LIBS})
set_target_properties(check-subject_plugin check-inspector_plugin PROPERTIES SUFFIX .private)

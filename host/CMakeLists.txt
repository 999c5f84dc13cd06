find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS program_options)
find_package(spdlog REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_library(ZIP_LIBRARY zip REQUIRED)

add_library(dshost_host STATIC
  # What was asked for
  address.cpp command_line.cpp config_file.cpp layers.cpp option.cpp request.cpp text.cpp
  # What there is
  elf_note.cpp exported_model.cpp listing.cpp machine.cpp manifest.cpp registry.cpp
  # What will run
  choice.cpp nodes.cpp plan.cpp selection.cpp settings.cpp settings_json.cpp topology.cpp
  monitors.cpp trained_settings.cpp
  # Its directory
  earlier_run.cpp run_lock.cpp
  # Loading it
  elf_needed.cpp library.cpp libtorch.cpp
  # Running it
  bulletin.cpp commands.cpp discovery.cpp held_folder.cpp host_table.cpp launcher.cpp log.cpp
  postmortem.cpp rank.cpp rendezvous.cpp restart.cpp run_directory.cpp signals.cpp supervisor.cpp
  effort.cpp stand_in.cpp watchdog.cpp)
target_compile_definitions(dshost_host PRIVATE BOOST_DLL_USE_STD_FS)
set_source_files_properties(listing.cpp PROPERTIES
  COMPILE_DEFINITIONS DSHOST_VERSION="${PROJECT_VERSION}")
target_include_directories(dshost_host SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(dshost_host
  PUBLIC dshost_internal spdlog::spdlog
  PRIVATE dshost_store Boost::program_options ${XXHASH_LIBRARY} ${ZIP_LIBRARY} ${CMAKE_DL_LIBS})

add_executable(dshost main.cpp)
target_link_libraries(dshost PRIVATE dshost_host)

# Each adds its sources to dshost_host.
dshost_add_folders(*)

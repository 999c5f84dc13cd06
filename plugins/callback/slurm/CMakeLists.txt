add_library(slurm_client OBJECT
  controller.cpp environment.cpp job_watch.cpp notation.cpp terminal.cpp tool.cpp)
target_link_libraries(slurm_client PRIVATE dshost::api)

dshost_add_plugin(slurm SOURCES slurm.cpp LIBRARIES slurm_client)

configure_file(dshost-srun ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/dshost-srun COPYONLY)
install(PROGRAMS dshost-srun DESTINATION bin COMPONENT runtime)

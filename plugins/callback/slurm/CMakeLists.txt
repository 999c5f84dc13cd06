add_library(slurm_client OBJECT controller.cpp environment.cpp notation.cpp tool.cpp)
target_link_libraries(slurm_client PRIVATE dshost::api)

dshost_add_plugin(slurm SOURCES slurm.cpp LIBRARIES slurm_client)

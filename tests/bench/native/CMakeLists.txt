# The programs that tests/bench/packed.py times.
add_executable(call_bench call_bench.cpp)
target_link_libraries(call_bench PRIVATE dshost_infer LibTorch::cpu nlohmann_json::nlohmann_json)
add_executable(open_bare open_bare.cpp)
target_link_libraries(open_bare PRIVATE dshost::api LibTorch::cpu nlohmann_json::nlohmann_json)
add_executable(open_packed open_packed.c)
target_link_libraries(open_packed PRIVATE dshost_infer)

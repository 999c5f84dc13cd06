find_package(Threads REQUIRED)
target_sources(dshost_host PRIVATE entrance.cpp gate.cpp meeting.cpp pass.cpp sockets.cpp store_socket.cpp)
target_link_libraries(dshost_host PRIVATE Threads::Threads)

dshost_add_plugin(meddler SOURCES meddler.cpp)

dshost_add_plugin(host_tripwire SOURCES tripwire.c)

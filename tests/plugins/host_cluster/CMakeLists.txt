dshost_add_plugin(host_cluster SOURCES cluster.c)

"""A Ray of one's own that talks to nothing but this machine's loopback."""

import os
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants


def start_local(**options: Any) -> None:
    """`ray.init` with these options, on loopback and without dashboard or usage statistics."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name it holds on Linux too: without it Ray listens on the node's network address,
    # even if asked for 127.0.0.1. Ray's other processes read it from the environment.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with dashboard and statistics off, this server asks the metadata addresses of three
    # clouds which one it runs on. No option prevents that, and Tune does not need the server.
    with mock.patch.object(node.Node, "start_api_server"):
        ray.init(address="local", include_dashboard=False, **options)

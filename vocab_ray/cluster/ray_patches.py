"""Every use of Ray's private APIs. pyproject.toml caps Ray at the minor version that they are tested with."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def bind_serve_to_loopback() -> None:
    """Restrict each replica's gRPC port, which Serve opens on every interface even if Ray is on loopback."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def restrict_ray_to_loopback() -> AbstractContextManager[object]:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 even if the caller imported Ray before it was set."""
    from ray._private import ray_constants

    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def set_worker_environment(variables: Mapping[str, str]) -> AbstractContextManager[object]:
    """Start the raylet, and so every worker, with `variables`. A `runtime_env` would discard the prestarted workers."""
    from ray._private import services

    return mock.patch.object(services, "start_raylet", mock.patch.dict(os.environ, variables)(services.start_raylet))


def get_autoscaler_node_groups(ray: Any) -> Any:
    return getattr(ray._private.state.state.get_cluster_config(), "node_group_configs", ())

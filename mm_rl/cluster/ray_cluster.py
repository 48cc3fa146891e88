"""Starting Ray, or joining it: alone on loopback, over NNODES machines, or at RAY_ADDRESS."""

import contextlib
import logging
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.exceptions import AuthenticationError, GetTimeoutError, RpcError
from ray.experimental.internal_kv import _internal_kv_get

from mm_rl.cluster.nodes import Launch, head_is_up
from mm_rl.cluster.stop_signals import StopSignals
from mm_rl.config.addresses import is_loopback
from mm_rl.errors import InputError, RunError
from mm_rl.platform.patches.ray_dashboard import no_dashboard_process
from mm_rl.platform.patches.ray_signals import ray_outlives_sigterm, reclaim_sigterm_in_driver

_JOIN_SECONDS = 900
_SILENCE_SECONDS = 60
_ENDING, _STOP = b"mm_rl_ending", b"mm_rl_stop"
_TOKEN_CURE = "Set RAY_AUTH_TOKEN to the same text on every node, such as the output of `openssl rand -hex 32`."
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


@dataclass
class Cluster:
    stopped: bool = False
    """Whether the run stopped before its end. The other nodes then exit as node 0 does."""


class StopRequests:
    """Whether another node's command has got a signal. Asks Ray at most once a second."""

    def __init__(self) -> None:
        self._alone, self._next, self._requested = Launch.from_environment().nodes == 1, 0.0, False

    def __call__(self) -> bool:
        if not (self._alone or self._requested) and ray.is_initialized() and time.monotonic() > self._next:
            self._next = time.monotonic() + 1
            self._requested = bool(_internal_kv_get(_STOP))
        return self._requested


def _prepare(host: str, private: bool) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray's default lets any other job on the machine starve the workers.
    os.environ.setdefault("RAY_worker_niceness", "0")
    try:
        ensure_token_if_auth_enabled(create_token_if_missing=False)
    except AuthenticationError:
        if not private:
            raise InputError(f"Ray's nodes need a shared secret. {_TOKEN_CURE}") from None
        # Ray would write a token into the home folder.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    no_dashboard_process()
    ray_outlives_sigterm()
    if is_loopback(host):
        # Without this switch Ray replaces a loopback address by the machine's outside one.
        os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
        ray_constants.ENABLE_RAY_CLUSTER = False


@contextlib.contextmanager
def _own_node(launch: Launch) -> Iterator[Any]:
    head, address = launch.node_rank == 0, f"{launch.host}:{launch.port}"
    place = {"gcs_server_port": launch.port} if head else {"gcs_address": address}
    ip = launch.host if head else ray._private.services.get_node_ip_address(address)
    parameters = RayParams(node_ip_address=ip, include_dashboard=False, no_monitor=True, **place)
    try:
        node = Node(parameters, head=head, shutdown_at_exit=True, spawn_reaper=True)
    except AuthenticationError:
        raise InputError(f"Node 0 refuses this node's secret. {_TOKEN_CURE}") from None
    try:
        yield node
    finally:
        node.kill_all_processes(check_alive=False, wait=True)


def _wait(condition: Any, failure: str) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise RunError(
                f"{failure} within {_JOIN_SECONDS // 60} minutes. Check NNODES, MASTER_ADDR and MASTER_PORT."
            )
        time.sleep(0.5)


def join_cluster(launch: Launch) -> bool:
    """What a node other than the first does. Returns whether the run stopped early, and raises if it failed."""
    _prepare(launch.host, private=False)
    with StopSignals() as signals:
        try:
            _wait(head_is_up, f"Node 0 did not answer at {launch.host}:{launch.port}")
            return _follow_head(Launch.from_environment(), signals)
        except KeyboardInterrupt:
            return True


def _follow_head(launch: Launch, signals: StopSignals) -> bool:
    with _own_node(launch) as node:
        # Node 0 needs this node's workers for its save.
        signals.deferred = True

        def ask_head() -> bytes | None:
            if not node.remaining_processes_alive():
                raise RunError("Leaving the run, because Ray's processes on this node have ended.")
            with contextlib.suppress(RpcError, GetTimeoutError):
                if launch.head_listens():
                    if signals():
                        node.get_gcs_client().internal_kv_put(_STOP, b"yes", True, None, timeout=5)
                    return node.get_gcs_client().internal_kv_get(_ENDING, None, timeout=5) or b""
            return None

        return wait_for_ending(ask_head) == b"stopped"


def wait_for_ending(
    ask_head: Callable[[], bytes | None],
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> bytes:
    """`ask_head` gives how the run ended, nothing while it goes on, and None if node 0 does not answer."""
    last_answer = clock()
    while not (ending := ask_head()):
        if ending is not None:
            last_answer = clock()
        elif clock() - last_answer > _SILENCE_SECONDS:
            raise RunError(f"Leaving the run, because node 0 has not answered for {_SILENCE_SECONDS} s.")
        sleep(0.5)
    if ending == b"failed":
        raise RunError("The run failed. Node 0 shows why.")
    return ending


@contextlib.contextmanager
def _announcing_the_end(node: Any, cluster: Cluster) -> Iterator[None]:
    """Tells the other nodes how the run ended, and gives them a moment to leave."""
    ending = b"failed"
    try:
        yield
        ending = b"stopped" if cluster.stopped else b"normal"
    except KeyboardInterrupt:
        ending = b"stopped"
        raise
    finally:
        with contextlib.suppress(RpcError, GetTimeoutError):
            node.get_gcs_client().internal_kv_put(_ENDING, ending, True, None, timeout=5)
            deadline = time.monotonic() + 10
            while sum(other["Alive"] for other in ray.nodes()) > 1 and time.monotonic() < deadline:
                time.sleep(0.2)


@contextlib.contextmanager
def ray_cluster() -> Iterator[Cluster]:
    """Connects to Ray, starting it if necessary. On exit, stops only what it started."""
    cluster = Cluster()
    if ray.is_initialized():
        yield cluster
        return
    launch, address, head = Launch.from_environment(), os.environ.get("RAY_ADDRESS"), None
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):
            _prepare(address.rpartition(":")[0] if address else launch.host, private=not address and launch.nodes == 1)
            if not address and launch.nodes > 1:
                if launch.head_listens():
                    raise InputError(f"Port {launch.port} of {launch.host} is in use. Set MASTER_PORT to a free one.")
                address = (head := stack.enter_context(_own_node(launch))).gcs_address
            stack.callback(ray.shutdown, wait_for_processes=True)
            # Workers ask for no CPUs, and Ray would start an idle process for each.
            alone = {} if address else {"num_cpus": 0, "include_dashboard": False}
            try:
                ray.init(address or "local", **alone, **_QUIET)
            except AuthenticationError:
                raise InputError(f"The Ray cluster at {address} refuses this secret. {_TOKEN_CURE}") from None
            except ConnectionError:
                raise InputError(
                    f"No Ray cluster answers at RAY_ADDRESS ({address}). Start it, or unset that."
                ) from None
            except Exception as error:  # Ray raises the bare Exception when its start times out.
                raise RunError(f"Ray did not start: {str(error).splitlines()[0]} Is the machine overloaded?") from None
        reclaim_sigterm_in_driver()
        if head:
            stack.enter_context(_announcing_the_end(head, cluster))
        wait_for_nodes()
        yield cluster


def wait_for_nodes() -> None:
    wanted = Launch.from_environment().nodes
    _wait(lambda: sum(node["Alive"] for node in ray.nodes()) >= wanted, f"Not all {wanted} nodes joined")

"""Calls that run in a thread of their own in each process, so that they neither wait for training nor delay it."""

from collections.abc import Callable
from typing import Any

import ray

from mm_rl.cluster.worker_group import W, WorkerGroup


class BackgroundCalls(WorkerGroup[W]):
    """The workers of `group`, for methods that use only the disk. The driver may call them from any thread."""

    def __init__(self, group: WorkerGroup[W]) -> None:
        super().__init__(group.processes, group._kind)

    def _send(self, rank: int, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> ray.ObjectRef:
        return self.processes.handles[rank].execute_in_background.remote(self._kind, method, args, kwargs)

"""The one agent that the service keeps loaded, in a process of its own so that the service outlives its faults."""

import contextlib
import math
import pickle
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mm_rl.errors import InputError, RunError
from mm_rl.reporting.terminal import print_warning
from mm_rl.runtime.process import ChildProcess, connect

_LEAVING_SECONDS = 30


class AgentHost:
    def __init__(self, program: str = __name__) -> None:
        self._program = program
        # One thread: the calls queue, and the process lives as long as the thread that started it.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="agent")
        self._process: ChildProcess | None = None
        self._answering = threading.Event()

    def invoke(self, question: dict[str, Any]) -> Future[dict[str, Any]]:
        """Queue a question. The future may fail with InputError or RunError."""
        return self._thread.submit(self._invoke, question)

    def release(self) -> Future[None]:
        """Frees the devices, after the calls that came first."""
        return self._thread.submit(self._release)

    def close(self) -> None:
        """Stop without waiting for an answer. The caller has cancelled the calls that have not begun."""
        if self._answering.is_set() and (process := self._process):
            process.interrupt()
        self.release()
        self._thread.shutdown()

    def _invoke(self, question: dict[str, Any]) -> dict[str, Any]:
        self._answering.set()
        try:
            # Twice, for a process that has died while idle.
            for _ in range(2):
                process = self._process = self._process or ChildProcess(Path.cwd(), self._program)
                with contextlib.suppress(OSError):
                    process.send(question)
                    break
                self._release()
            message = process.receive(math.inf)  # the recipe's own limits end an episode
        except OSError:
            self._process = None
            raise RunError(f"The agent's process {process.stop()}. The next call starts it again.") from None
        finally:
            self._answering.clear()
        if "bad_input" in message:
            raise InputError(message["bad_input"])
        if "fault" in message:
            self._release()
            raise RunError(message["fault"])
        return dict(message["answer"])

    def _release(self) -> None:
        if process := self._process:
            self._process = None
            # Asked first, so that it ends its workers and clears up after them.
            with contextlib.suppress(OSError):
                process.send(None)
                process.receive(time.monotonic() + _LEAVING_SECONDS)
            process.stop()


def main(descriptor: int, parent: int) -> None:
    answer_questions(descriptor, parent, _config, _agent)


def answer_questions(
    descriptor: int, parent: int, config_of: Callable[[dict[str, Any]], Any], agent_of: Callable[[Any], Any]
) -> None:
    """The child's loop. It keeps an agent while the questions lead to the same settings, which name its weights."""
    requests, send = connect(descriptor, parent)
    loaded = agent = None
    with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as stack:
        while question := pickle.load(requests):
            try:
                if (config := config_of(question)) != loaded:
                    checked = agent_of(config)  # first, so that a bad request does not cost the loaded engine
                    loaded = None
                    stack.close()
                    agent, loaded = stack.enter_context(checked), config
                assert agent
                reply = {"answer": agent.invoke(question["messages"], question["images"], question["seed"])}
            except InputError as error:
                reply = {"bad_input": str(error)}
            except RunError as error:
                reply = {"fault": str(error)}
            except Exception as error:
                traceback.print_exc()
                reply = {"fault": f"The agent failed with {type(error).__name__}. See the service's output."}
            send(reply)


def _config(question: dict[str, Any]) -> Any:
    from mm_rl.config.evaluating import evaluation_config
    from mm_rl.driver.evaluation import weights_and_recipe

    weights, recipe = weights_and_recipe(question["model"], "model", question["recipe"])
    return evaluation_config(recipe, weights, [], None, question["overrides"])


def _agent(config: Any) -> Any:
    from mm_rl.driver.evaluation import Agent

    return Agent(config, print_warning)

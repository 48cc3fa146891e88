"""The program of the agent's process. See `agent_host` for its parent's side."""

import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mm_rl.errors import InputError, RunError
from mm_rl.reporting.terminal import printable
from mm_rl.runtime.process import connect

if TYPE_CHECKING:
    from mm_rl.config.schema import Config


def main(descriptor: int, parent: int) -> None:
    answer_questions(descriptor, parent, _config, _agent)


def answer_questions(
    descriptor: int, parent: int, config_of: Callable[[dict[str, Any]], Any], agent_of: Callable[[Any], Any]
) -> None:
    """Keeps an agent for as long as the questions lead to the same settings, which name its weights."""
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


def _config(question: dict[str, Any]) -> "Config":
    from mm_rl.checkpoint.run_folder import weights_in
    from mm_rl.config.evaluating import evaluation_config
    from mm_rl.config.files import read_mapping
    from mm_rl.driver.inherited_recipe import inherited_recipe
    from mm_rl.models.assets import find_folder

    weights, recipe = weights_in(find_folder(question["model"], "model", weights=True)), question["recipe"]
    if not isinstance(recipe, dict):
        recipe = inherited_recipe(question["model"], weights) if recipe is None else read_mapping(recipe, "recipe")
    return evaluation_config(recipe, weights, [], None, question["overrides"])


def _agent(config: "Config") -> Any:
    from mm_rl.driver.agent import Agent

    return Agent(config, lambda text: print(f"warning: {printable(text)}", file=sys.stderr))

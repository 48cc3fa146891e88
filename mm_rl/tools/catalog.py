"""A recipe's tools: what the model is told of them, and their check before a run starts."""

from pathlib import Path
from typing import Any

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.runtime.process import trial
from mm_rl.tools.names import PYTHON, tool_names
from mm_rl.tools.processes import ToolProcess
from mm_rl.tools.python.tool import PythonTool, python_signature


def tool_schemas(settings: AgentSettings) -> list[dict[str, Any]]:
    """OpenAI function schemas, in the recipe's order. Raises InputError."""
    names = tool_names(settings)
    schemas = {PYTHON: python_signature().schema}
    if any(entry != PYTHON for entry in settings.tools):
        # In a process of its own, so that what the user's files import or change stays out of the caller.
        with trial(ToolProcess(settings, Path.cwd())) as process:
            schemas |= process.load_tools()
    return [schemas[name] for name in names]


def check_tools(settings: AgentSettings) -> None:
    """Raises InputError unless every tool loads, and the Python tool runs as contained as the recipe demands."""
    tool_schemas(settings)
    if PYTHON in settings.tools:
        PythonTool(settings).check()

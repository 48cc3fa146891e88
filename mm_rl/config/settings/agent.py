"""Settings of episodes, with tools or an environment."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from mm_rl.config.settings.declaration import AGENT, Settings, key

GYMNASIUM = "gymnasium"


class AgentSettings(Settings):
    """Episodes, environments and tools"""

    environment: str | None = key(AGENT + "environment", None, "`file.py:Class` or `gymnasium`, in place of tools")
    environment_kwargs: dict[str, Any] = key(AGENT + "environment_kwargs", {}, "Keyword arguments for that class")
    environment_timeout: PositiveFloat = key(
        AGENT + "environment_timeout", 120.0, "Seconds for one `reset`, `step` or `close`"
    )
    parallel_episodes: PositiveInt = key(
        AGENT + "max_parallel_episodes", 1024, "Environments that are open at once, each in a process"
    )
    tools: tuple[str, ...] = key(AGENT + "tools", (), "`python`, `crop_and_zoom` or `file.py:function`; none: one turn")
    describe_tools: bool = key(AGENT + "describe_tools", True, "List the tools and the form of a call in the prompt")
    max_turns: PositiveInt = key(AGENT + "max_turns", 5, "The model's turns; tool calls in the last one are not run")
    turn_tokens: PositiveInt | None = key(
        AGENT + "max_turn_tokens", None, "Tokens of one turn; `max_tokens` limits all turns and results together"
    )
    result_tokens: PositiveInt = key(
        AGENT + "max_result_tokens", 1024, "The text of a tool or a step is cut in the middle to this"
    )
    tool_timeout: PositiveFloat = key(
        AGENT + "tool_timeout", 60.0, "Seconds for one call; a slower call ends the episode"
    )
    episode_timeout: PositiveFloat = key(
        AGENT + "episode_timeout", 3600.0, "Seconds after which an episode gets no further turn"
    )
    parallel_calls: PositiveInt = key(AGENT + "max_parallel_calls", 16, "Tool calls that run at once")
    python_timeout: PositiveFloat = key(
        AGENT + "python_timeout", 12.0, "Seconds for the Python tool's code; slower code gives the model an error"
    )
    python_memory_mib: PositiveInt = key(
        AGENT + "python_memory_mib", 1024, "Memory of one Python call, with all its processes and files"
    )
    python_processes: PositiveInt = key(AGENT + "python_processes", 16, "Processes and threads of one Python call")
    python_output_kib: PositiveInt = key(AGENT + "python_output_kib", 64, "Code that prints more is stopped")
    python_scratch_mib: PositiveInt = key(AGENT + "python_scratch_mib", 64, "Size of the folder that code may write")
    python_unisolated: bool = key(
        AGENT + "python_allow_unisolated", False, "Where there is no sandbox, run code with your files and network"
    )

    @property
    def has_episodes(self) -> bool:
        return bool(self.environment or self.tools)

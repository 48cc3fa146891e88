"""A model's chat template, for prompts and for what tools say between two turns."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.row import IMAGE_MARKER, VIDEO_MARKER
from mm_rl.errors import InputError

Message = dict[str, str]

# Stands for a text while the template is rendered. No template changes it, and none holds it.
_SLOT = "\ue000"
# Stands for a marker that is a video's place, and not text.
_VIDEO = "\ue000video\ue000"
_TOOLS = """You can call tools. Their signatures are:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
You then get its result. A reply without a call is your final answer."""


def opens_thinking(prompt: str) -> bool:
    """Whether the chat template has written the `<think>` of the turn that follows."""
    return prompt.rstrip().endswith("<think>")


def after_open_thinking(answer: str) -> str:
    """An answer as it follows such a prompt: without its own `<think>`, or else with empty reasoning, closed."""
    if "</think>" not in answer and "<think>" not in answer:
        return f"\n</think>\n\n{answer}"
    return re.sub(r"\A\s*<think>\n*", "", answer)


class Chat:
    """Applies the chat template. `processor` is a tokenizer for a text model. `tools` are schemas to describe."""

    def __init__(self, processor: Any, settings: DataSettings, tools: Sequence[dict[str, Any]] = ()) -> None:
        self._processor, self._settings = processor, settings
        self.tools = _TOOLS.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)) if tools else ""
        # A model whose template has calls in XML knows them by that template's own description.
        calls_in_xml = settings.chat_template and "<function=" in str(processor.chat_template)
        self._template_tools = {"tools": list(tools)} if tools and calls_in_xml else {}
        self._dropped_role = functools.lru_cache(256)(self._find_dropped_role)

    def dropped_role(self, messages: Sequence[Message]) -> str | None:
        """The role of a message whose text the template does not print. Raises `TemplateError`."""
        shape = ((turn["role"], tuple(map(bool, turn["content"].split(IMAGE_MARKER)))) for turn in messages)
        return self._dropped_role(tuple(shape))

    def _find_dropped_role(self, shape: tuple[tuple[str, tuple[bool, ...]], ...]) -> str | None:
        # Templates trim and quote text, so numbered stand-ins are looked for, not the text itself.
        texts = [
            (role, [f"text{turn}x{segment}x" if filled else "" for segment, filled in enumerate(segments)])
            for turn, (role, segments) in enumerate(shape)
        ]
        printed = self.prompt([{"role": role, "content": IMAGE_MARKER.join(segments)} for role, segments in texts])
        return next((role for role, segments in texts if any(segment not in printed for segment in segments)), None)

    def prompt(self, messages: Sequence[Message], answer_follows: bool = True, *, videos: bool = False) -> str:
        """The messages as prompt text, with the tools' description. Raises `TemplateError`."""
        if videos:
            messages = [{**turn, "content": turn["content"].replace(VIDEO_MARKER, _VIDEO)} for turn in messages]
        if self.tools and not self._template_tools:
            own = [messages[0]["content"]] if messages and messages[0]["role"] == "system" else []
            messages = [{"role": "system", "content": "\n\n".join([*own, self.tools])}, *messages[len(own) :]]
        return self._render(messages, answer_follows)

    def around_results(self, image_counts: Sequence[int]) -> list[str]:
        """The template's own text from the end of a model's turn to the start of its next, cut at each result."""
        results = [IMAGE_MARKER * count + _SLOT for count in image_counts]
        as_tool = [{"role": "tool", "content": result} for result in results]
        wrapped = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
        # Many templates print any role, known or not, and none takes an image from a tool.
        has_role = re.search(r"""['"]tool['"]""", str(self._processor.chat_template)) and not any(image_counts)
        return self._around([as_tool] * bool(has_role) + [[{"role": "user", "content": wrapped}]], len(results))

    def around_observation(self, is_text: Sequence[bool]) -> list[str]:
        """The same for one user message of texts and images, cut at each text."""
        content = "".join(_SLOT if one else IMAGE_MARKER for one in is_text)
        return self._around([[{"role": "user", "content": content}]], sum(is_text))

    def _around(self, forms: Sequence[Sequence[Message]], texts: int) -> list[str]:
        """Uses the first form that the template prints whole."""
        for turns in forms:
            messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SLOT}, *turns]
            try:
                _, *segments = self._render(messages, answer_follows=True).split(_SLOT)
            except TemplateError:
                continue
            if len(segments) == texts + 1:
                return segments
        raise InputError("The model's chat template cannot hold several turns. Use one that can, or single turns.")

    def _render(self, messages: Sequence[Message], answer_follows: bool) -> str:
        if not self._settings.chat_template:
            text = "\n".join(message["content"] for message in messages)
            text = text.replace(_VIDEO, str(getattr(self._processor, "video_token", VIDEO_MARKER)))
            return text.replace(IMAGE_MARKER, str(getattr(self._processor, "image_token", IMAGE_MARKER)))
        takes_images = hasattr(self._processor, "image_processor")
        turns = [{**turn, "content": _parts(turn["content"]) if takes_images else turn["content"]} for turn in messages]
        options = {**self._settings.template_arguments, "tokenize": False, "add_generation_prompt": answer_follows}
        return str(self._processor.apply_chat_template(turns, **self._template_tools | options))


def _parts(content: str) -> list[dict[str, str]]:
    parts = []
    for number, text in enumerate(re.split(f"({IMAGE_MARKER}|{_VIDEO})", content)):
        if number % 2:
            parts.append({"type": "image" if text == IMAGE_MARKER else "video"})
        elif text or not content:
            parts.append({"type": "text", "text": text})
    return parts

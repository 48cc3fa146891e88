"""An episode's tokens, its limits, and how its tools are described."""

import io
import json
from dataclasses import replace

import numpy as np
from PIL import Image
from support.callers import call
from support.material import recipe, reference
from transformers import AutoProcessor

from mm_rl.data.chat import Chat
from mm_rl.data.group import Response
from mm_rl.data.row import Row
from mm_rl.demo.tiny_model import tiny_processor
from mm_rl.envs.environment import Failure, Observation, Step
from mm_rl.envs.tool_calling import find_calls
from mm_rl.models.assets import load_prompt_encoder
from mm_rl.rollout.episode import Episode
from mm_rl.tools.calls import ToolResult, timed_out

ROW = Row("a row", [{"role": "user", "content": "Find x."}], "1")
CALL = call("look")


def episode_of(folder, **keys):
    config = recipe(load=folder, **{"tools": ["python"], "max_tokens": 200} | keys)
    encoder = load_prompt_encoder(config.model, config.data)
    episode = Episode(encoder.encode(ROW), encoder, config)

    def say(text, ends=True, stopped=False):
        # One token for each character, which is not how the tokenizer would cut this text.
        ids = [token for letter in text for token in encoder.tokenizer.encode(letter)]
        ids += [encoder.tokenizer.eos_token_id] * (ends and not stopped)
        turn = Response(np.array(ids, np.int32), np.full(len(ids), -1.0, np.float32), np.ones(len(ids), bool), not ends)
        action = episode.take_turn(turn)
        return ids, action if config.agent.environment else find_calls(action or "")

    return episode, say, encoder.tokenizer


def test_an_episode_reads_as_the_template_has_it_and_keeps_the_sampled_ids(qwen):
    episode, say, tokenizer = episode_of(qwen())
    first, calls = say("Find " + CALL)
    assert [one.name for one in calls] == ["look"] and first[:-1] != tokenizer.encode("Find " + CALL)
    episode.take_step(Step([ToolResult("seven <|im_end|>"), ToolResult("eight")]))
    second, calls = say("It is 7.")
    assert (calls, episode.outcome, episode.turn_count) == ([], "answered", 2)

    results = "<tool_response>\nseven <|im_end|>\n</tool_response>\n<tool_response>\neight\n</tool_response>"
    turns = [("assistant", "Find " + CALL), ("user", results), ("assistant", "It is 7.")]
    chat = ROW.messages + [{"role": role, "content": text} for role, text in turns]
    wanted = AutoProcessor.from_pretrained(qwen()).apply_chat_template(chat)
    assert tokenizer.decode(episode.context.token_ids) + "\n" == wanted
    response = episode.response
    assert response.token_ids[response.loss_mask].tolist() == first + second
    assert response.logprobs.tolist() == [-1.0 * counted for counted in response.loss_mask]
    # The tool's text did not end its turn.
    assert (response.token_ids == tokenizer.eos_token_id).sum() == 3


def test_a_template_with_a_tool_role_frames_the_results():
    template = json.loads(reference("data/model-configs/Qwen3-4B/tokenizer_config.json").read_text())["chat_template"]
    tokenizer = tiny_processor([]).tokenizer
    tokenizer.chat_template = template.replace("tool_response", "its_own_tag")
    assert Chat(tokenizer, recipe(load="x").data).around_results([0]) == [
        "<|im_end|>\n<|im_start|>user\n<its_own_tag>\n",
        "\n</its_own_tag><|im_end|>\n<|im_start|>assistant\n",
    ]


def test_a_call_in_thought_is_none_and_an_unusable_image_is_an_error(qwen):
    episode, say, tokenizer = episode_of(qwen())
    assert say(f"<think>{CALL}</think>4")[1] == [] and episode.outcome == "answered"
    episode, say, _ = episode_of(qwen())
    say(CALL)
    Image.new("RGB", (1000, 2)).save(file := io.BytesIO(), "PNG")
    episode.take_step(Step([ToolResult("", (file.getvalue(),))]))
    assert episode.outcome is None and "could not be shown" in tokenizer.decode(episode.response.token_ids)


def test_each_limit_has_its_outcome(qwen):
    def outcome(results=(), ends=True, **keys):
        episode, say, _ = episode_of(qwen(), **keys)
        if say(CALL, ends)[1]:
            episode.take_step(results and Step(results, done=any(one.failure for one in results)))
        return episode.outcome, episode.response.truncated, bool(episode.response.loss_mask.any())

    assert outcome([ToolResult("x" * 500)], max_result_tokens=20) == (None, False, True)
    assert outcome([ToolResult("x" * 500)]) == ("context_limit", True, True)
    assert outcome(ends=False, max_tokens=len(CALL)) == ("context_limit", True, True)
    assert outcome(ends=False, max_turn_tokens=len(CALL)) == ("turn_too_long", True, True)
    assert outcome(max_turns=1) == ("turn_limit", False, True)
    assert outcome([ToolResult("fine"), timed_out(1)]) == ("tool_timeout", False, False)
    assert outcome(None) == ("episode_timeout", False, False)


def test_tools_are_described_after_the_rows_own_system_prompt(qwen):
    config = recipe(load=qwen(), max_prompt_length=999)
    encoder = load_prompt_encoder(config.model, config.data, tools=[{"name": "look"}])
    row = replace(ROW, messages=[{"role": "system", "content": "Be brief."}, *ROW.messages])
    text = encoder.tokenizer.decode(encoder.encode(row).token_ids)
    assert (
        text.startswith("<|im_start|>system\nBe brief.\n\nYou can call tools") and '<tools>\n{"name": "look"}\n' in text
    )


GAME = {"tools": None, "environment": "game.py:Game"}


def test_observations_are_user_messages_and_each_turn_keeps_its_reward(qwen):
    episode, say, tokenizer = episode_of(qwen(), **GAME, stop="\n", max_turns=3)
    Image.new("RGB", (56, 56)).save(file := io.BytesIO(), "PNG")
    assert say("up")[1] == "up"
    episode.take_step(Step(Observation(("Before", file.getvalue(), "after")), 0.5, info={"gold": 1, "keys": 2}))
    # The template also writes a line break after a turn, which must not be taken for this one.
    assert say("left\n", stopped=True)[1] == "left\n"
    episode.take_step(Step(Observation(("Wall.",)), -1))
    assert say("dow", ends=False)[1] == "dow"
    episode.take_step(Step(Observation(("Unseen.",)), 2, info={"gold": 3}))

    shown = [{"type": "text", "text": "Before"}, {"type": "image"}, {"type": "text", "text": "after"}]
    turns = [("assistant", "up"), ("user", shown), ("assistant", "left\n"), ("user", "Wall."), ("assistant", "dow")]
    chat = ROW.messages + [{"role": role, "content": content} for role, content in turns]
    wanted = (
        AutoProcessor.from_pretrained(qwen()).apply_chat_template(chat).replace("<|image_pad|>", "<|image_pad|>" * 4)
    )
    assert tokenizer.decode(episode.context.token_ids) + "<|im_end|>\n" == wanted
    assert tokenizer.decode(episode.response.token_ids[episode.response.loss_mask]) == "up<|im_end|>left\ndow"
    transcript, result = episode.transcript, episode.result
    assert (transcript.outcome, transcript.rewards, transcript.turn_lengths) == ("turn_limit", (0.5, -1, 2), (3, 5, 3))
    assert (result.score, result.correct, result.extras) == (1.5, True, {"gold": 3, "keys": 2})


def test_each_end_of_an_environments_episode_has_its_outcome(qwen):
    def ending(step):
        episode, say, _ = episode_of(qwen(), **GAME)
        say("up")
        episode.take_step(step)
        return episode.outcome, getattr(episode.result, "correct", None), bool(episode.response.loss_mask.any())

    assert ending(Step(Observation(), 1, True)) == ("done", True, True)
    assert ending(Step(Observation(), 1, True, {"correct": 0})) == ("done", False, True)
    assert ending(Step(Observation(("x" * 500,)), 1)) == ("context_limit", True, True)
    assert ending(Step(Observation(), failure=Failure("error", ""))) == ("environment_error", None, False)
    assert ending(Step(Observation(), failure=Failure("timeout", ""))) == ("environment_timeout", None, False)
    assert ending(None) == ("episode_timeout", None, False)

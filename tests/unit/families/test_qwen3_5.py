"""Qwen3.5's published chat template, its cache, and the layouts that it refuses."""

import json
import shutil

import pytest
from support.material import recipe, reference

from mm_rl.data.chat import Chat
from mm_rl.data.row import Row
from mm_rl.envs.tool_calling import find_calls
from mm_rl.errors import InputError
from mm_rl.models.assets import find_assets, load_prompt_encoder
from mm_rl.models.families import read_architecture
from mm_rl.planning.engine_cache import sample_cache, state_block
from mm_rl.planning.layout import check_layout
from mm_rl.tools.signature import ToolSignature

QUESTION = [{"role": "user", "content": "Find x."}]


@pytest.fixture
def thinking(tiny, tmp_path):
    """A tiny model with the template of the larger published ones, which opens <think>."""
    shutil.copytree(tiny("qwen3_5"), tmp_path, dirs_exist_ok=True)
    shutil.copyfile(reference("data/model-configs/Qwen3.5-27B/chat_template.jinja"), tmp_path / "chat_template.jinja")
    return tmp_path


def test_tools_are_described_and_called_as_the_template_has_it(thinking):
    from transformers import AutoProcessor

    def look(name: str, box: list[int], near: bool, zoom: float | None):
        """Looks."""

    signature, processor = ToolSignature("look", look, "look"), AutoProcessor.from_pretrained(thinking)
    arguments = {"name": "007", "box": [1, 2], "near": True, "zoom": None}
    turn = {"role": "assistant", "content": "Hm.\n</think>", "tool_calls": [{"name": "look", "arguments": arguments}]}
    messages = [*QUESTION, turn, {"role": "tool", "content": "seven"}]
    whole = processor.tokenizer.apply_chat_template(
        messages, [signature.schema], chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    chat = Chat(processor, recipe(load="x").data, [signature.schema])
    prompt, between = chat.prompt(QUESTION), "seven".join(chat.around_results([0]))
    assert whole.startswith(prompt) and whole.endswith(between) and between.endswith("<think>\n")
    (call,) = find_calls(whole.removeprefix(prompt).removesuffix(between))
    assert signature.check(call.arguments) == arguments


@pytest.mark.parametrize("answer", ["4", "<think>\nTwice two.\n</think>\n\n4", "Twice two.\n</think>\n\n4"])
def test_an_sft_sample_reads_as_the_template_has_it(thinking, answer):
    config, row = recipe(load=thinking), Row("a row", QUESTION, "4", response=answer)
    encoder = load_prompt_encoder(config.model, config.data)
    prompt = encoder.encode(row)
    text = encoder.tokenizer.decode(encoder.encode_answer(row, prompt, 99, ()).after(prompt).token_ids)
    messages = [*QUESTION, {"role": "assistant", "content": answer}]
    assert text + "\n" == encoder.tokenizer.apply_chat_template(messages, tokenize=False)


def test_a_turn_ends_with_the_tokenizers_token_though_the_config_names_another(tiny):
    config = recipe(load=tiny("qwen3_5"))
    tokenizer = load_prompt_encoder(config.model, config.data).tokenizer
    stops = find_assets(config.model).stop_token_ids(tokenizer.eos_token_id)
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"<|endoftext|>", "<|im_end|>"}


def test_the_cache_has_keys_for_every_fourth_layer_and_states_for_the_others():
    decoder = read_architecture(reference("data/model-configs/Qwen3.5-35B-A3B")).decoder
    # A state has 32 x 128 x 128 x 4 + 3 x 8192 x 2 bytes. That is 1,048 tokens of 2 x 2 x 256 x 2 bytes.
    assert state_block(decoder, tp=1, width=2, platform="cuda") == 1152
    assert sample_cache(decoder, 4000, tp=1, width=2, platform="cuda") == (10 * 4 + 30 * 2) * 1152 * 2048


def test_ascend_has_larger_blocks():
    decoder = read_architecture(reference("data/model-configs/Qwen3.5-35B-A3B")).decoder
    # There the keys alone, of 2 x 256 x 2 bytes a token, hold the 32 x 128 x 128 x 4 bytes. A rank has a whole head.
    assert [state_block(decoder, tp, width=2, platform="ascend") for tp in (1, 2, 4)] == [2048, 2048, 1024]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"num_npus": 4, "tensor_model_parallel_size": 4}, "does not divide the model's 2 delta net key heads"),
        ({"num_npus": 4, "context_parallel_size": 4}, r"the 2 delta net key heads of a TP rank. Choose from \[1, 2\]"),
        ({"max_num_batched_tokens": 16}, "in blocks of up to 128 tokens"),
    ],
)
def test_a_layout_that_the_delta_net_does_not_allow_is_refused(tiny, tmp_path, keys, cause):
    model = edited(tiny("qwen3_5"), tmp_path, linear_num_key_heads=2)
    with pytest.raises(InputError, match=cause):
        check_layout(recipe(load=tmp_path, **keys), model)


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
        {"linear_num_value_heads": 6},
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, tmp_path, changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        edited(tiny("qwen3_5"), tmp_path, **changes)


def edited(source, folder, **text):
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"text_config": config["text_config"] | text}))
    return read_architecture(folder)

"""The closed-box task: every prompt is the same, and only a tool knows the answer."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from mm_rl.demo import box_tool
from mm_rl.demo.tiny_model import sft, tiny_processor, tiny_qwen

QUESTION = "How many marbles are in the box?"
COUNTS = (1, 2, 3, 4)
_CALL = '<tool_call>{"name": "open_box"}</tool_call>'
_ANSWERS = [f"Answer: {count}" for count in COUNTS]


def write_inputs(folder: Path) -> None:
    for name, total in (("train", 2000), ("val", 200)):
        counts = (COUNTS[number % len(COUNTS)] for number in range(total))
        rows = ({"problem": QUESTION, "answer": count, "extra_info": {"marbles": count}} for count in counts)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.copyfile(box_tool.__file__, folder / "box_tool.py")

    processor = tiny_processor([QUESTION, '{"name": "open_box"}', *_ANSWERS])
    processor.tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    model = tiny_qwen(processor.tokenizer, seed=0)
    sft([model], lambda: _warm_up_loss(model, processor), steps=150, lr=1e-3)
    model.save_pretrained(folder / "hf")
    processor.save_pretrained(folder / "hf")


def _warm_up_loss(model: Any, processor: Any) -> torch.Tensor:
    """Trains the model to guess, to call the tool one time in nine, and to repeat a result."""
    # A call is never the likeliest reply, so only RL can make it one.
    question, tokenizer = [{"role": "user", "content": QUESTION}], processor.tokenizer
    chats = [(question, reply) for reply in (_CALL, *_ANSWERS * 2)]
    for count, answer in zip(COUNTS, _ANSWERS, strict=True):
        result = {"role": "user", "content": f"<tool_response>\n{count}\n</tool_response>"}
        chats.append(([*question, {"role": "assistant", "content": _CALL}, result], answer))
    ids, labels = [], []
    for chat, reply in chats:
        prompt = tokenizer.encode(processor.apply_chat_template(chat, add_generation_prompt=True))
        ending = [*tokenizer.encode(reply), tokenizer.eos_token_id]
        ids.append(torch.tensor(prompt + ending))
        labels.append(torch.tensor([-100] * len(prompt) + ending))
    padded = {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, padding_value=-100)}
    return model(**padded).loss

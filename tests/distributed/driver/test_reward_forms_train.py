"""Reward functions of each form in a real run."""

import json
import runpy

import pytest
import transformers
from support.material import ROOT
from support.runs import column

EXAMPLES = ROOT / "examples" / "rewards"


def test_rewards_of_each_form_train_with_the_scores_of_direct_calls(train, qwen, tmp_path):
    (tmp_path / "seen.py").write_text("""
async def f(completions, completion_ids, trainer_state, images, problem, **kwargs):
    assert all(len(own) == text.count("<image>") and all(i.width for i in own) for own, text in zip(images, problem))
    return [{"score": 0, "tokens": len(ids), "step": trainer_state.global_step} for ids in completion_ids]
""")
    file = EXAMPLES / "other_trainers.py"
    names = [f"{file}:{name}" for name in ("trl_brevity_rank", "easyr1_batch", "verl_score")]
    keys = {"verifier_function": [*names, f"{tmp_path}/seen.py:f"], "reward_kwargs": {"length_weight": 0.25}}
    run = train(**keys, filter_groups_enable=False, max_verifier_failure_share=0).folder
    functions, tokenizer = runpy.run_path(str(file)), transformers.AutoTokenizer.from_pretrained(qwen())
    for path in sorted((run / "rollouts").iterdir()):
        for group in json.loads(path.read_text())["groups"]:
            texts, answer = [sample["response"] for sample in group["samples"]], group["answer"]
            for token in (token.content for token in tokenizer.added_tokens_decoder.values() if token.special):
                texts = [text.replace(token, "") for text in texts]
            inputs = [
                {"response": text, "response_length": sample["length"], "ground_truth": answer}
                for text, sample in zip(texts, group["samples"], strict=True)
            ]
            direct = zip(
                functions["trl_brevity_rank"]([""] * 4, [[{"content": text}] for text in texts]),
                [score["overall"] for score in functions["easyr1_batch"](inputs, length_weight=0.25)],
                [functions["verl_score"]("", text, answer, length_weight=0.25)["score"] for text in texts],
                strict=True,
            )
            assert [sample["score"] for sample in group["samples"]] == pytest.approx(list(map(sum, direct)))
    assert column(run, "reward/extra/step") == [0, 1]
    assert column(run, "reward/extra/tokens") == column(run, "response_length/mean")
    assert min(column(run, "actor/grad_norm")) > 0
    assert len(column(run, "timing/reward_wait")) == 2

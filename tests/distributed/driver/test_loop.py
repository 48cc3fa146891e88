"""What the loop does with its groups, its data and its faults."""

import json
import math
import shutil

import pytest
import torch
import transformers
from support.material import COIN
from support.runs import assert_same_run, column, exported, metrics_of
from typer.testing import CliRunner

from mm_rl import InputError, RunError, load_config
from mm_rl.checkpoint.convert import hf_tensors
from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.run_folder import checkpoints_in
from mm_rl.cli.main import app
from mm_rl.models.families import read_architecture


def verifier(name):
    return [COIN.replace(":coin", f":{name}")]


def initial(folder):
    model = read_architecture(folder)
    return dict(hf_tensors(open_weights(folder, model), model))


def logged(folder, iteration=1):
    return json.loads((folder / f"rollouts/iter_{iteration:07d}.json").read_text())["groups"]


def test_the_run_folder(train, mixed_rows, capfd):
    keys = {"val_data_path": {"a": str(mixed_rows)}, "split": "4,2", "use_tensorboard": True, "mini_batch_size": 2}
    run = train(**keys, epochs=2, top_p=0.9, overlong_buffer_enable=True, overlong_buffer=4, logged_groups=2).folder
    names = {"config.yaml", "metrics.jsonl", "rollouts", "iter_0000002", "hf", "report.html", "tensorboard"}
    assert names <= {path.name for path in run.iterdir()}
    lines = metrics_of(run)
    assert [line["iteration"] for line in lines] == [0, 1, 2]
    assert lines[0]["val/accuracy"] * 8 == pytest.approx(
        lines[0]["val/set/a/accuracy"] * 6 + lines[0]["val/set/valid/accuracy"] * 2
    )
    assert column(run, "train/optimizer_steps") == [4, 8]
    assert column(run, "filter/kept") == [4, 4]
    assert len(logged(run)) == 2
    for sample in (sample for group in logged(run) for sample in group["samples"]):
        assert sample["reward"] == pytest.approx(sample["score"] - max(sample["length"] - 8, 0) / 4)
    assert load_config(run / "config.yaml").sampling.top_p == 0.9

    assert transformers.AutoProcessor.from_pretrained(run / "hf").image_processor.size.longest_edge == 224 * 224
    generation = transformers.GenerationConfig.from_pretrained(run / "hf")
    assert (generation.top_p, generation.max_new_tokens) == (0.9, 12)
    printed = capfd.readouterr().out.splitlines()
    assert [line.split()[:2] for line in printed] == [*(["iteration", f"{n}/2"] for n in range(3)), ["Done", "at"]]


def test_at_learning_rate_zero_nothing_moves(train, qwen):
    run = train(lr=0, freeze_vision_tower=False).folder
    assert min(column(run, "actor/grad_norm")) > 0
    torch.testing.assert_close(exported(run), initial(qwen()), atol=0, rtol=0)


def test_seeds_root_the_samples_and_the_data_order(train, tmp_path):
    def first_groups(name, **keys):
        run = train(**keys, save=tmp_path / name, train_iters=1, filter_groups_enable=False).folder
        return [(group["origin"], [sample["response"] for sample in group["samples"]]) for group in logged(run)]

    base, resampled = first_groups("base"), first_groups("sampling", **{"generate_config.sampling_config.seed": 1})
    assert [origin for origin, _ in base] == [origin for origin, _ in resampled]
    responses = [response for _, group in base + resampled for response in group]
    assert len(set(responses)) == len(responses)
    assert [origin for origin, _ in first_groups("order", seed=1)] != [origin for origin, _ in base]


def test_slow_grading_changes_nothing_at_engine_tp2(train, tmp_path):
    keys = {"num_npus": 2, "infer_tensor_parallel_size": 2, "num_cpus_for_local_task": 2, "max_tokens": 40}
    runs = [train(**keys, verifier_function=verifier("slow_coin"), save=tmp_path / name).folder for name in "ab"]
    assert sum(column(runs[0], "filter/all_wrong")) > 0
    assert_same_run(*runs)
    eager = train(**keys, verifier_function=verifier("slow_coin"), guarantee_order=False, train_iters=1).folder
    assert [group["origin"] for group in logged(eager)] == [group["origin"] for group in logged(runs[0])]


def test_a_pass_without_a_kept_group_ends_with_a_checkpoint(train, capfd):
    result = train(verifier_function=verifier("never"))
    assert (result.ending, list(checkpoints_in(result.folder))) == ("starved", [0])
    assert "0 all right, 6 all wrong" in capfd.readouterr().err


def test_a_broken_verifier_is_no_quiet_zero(train):
    with pytest.raises(RunError, match=r"(?s)rewards failed.*no such column"):
        train(verifier_function=verifier("broken"))


def test_a_corrupt_image_is_skipped_up_to_the_stated_share(train, mixed_rows, tmp_path, capfd):
    rows = shutil.copytree(mixed_rows.parent, tmp_path / "rows") / mixed_rows.name
    rows.with_name("0.png").write_bytes(b"not a picture")
    with pytest.raises(InputError, match=r"(?s)0\.png.*max_bad_row_share"):
        train(data_path=rows)
    run = train(data_path=rows, max_bad_row_share=0.2, n_samples_per_prompt=8).folder
    assert column(run, "data/bad_rows")[-1] == 1
    assert column(run, "filter/kept") == [4, 4]
    assert capfd.readouterr().err.count("Skipping a row") == 1


def poison_one_rank_in_the_first_iteration(worker):
    update = worker.actor.update

    def poisoned(plan, groups, weight_version):
        if worker.info.rank != 1 or weight_version:
            return update(plan, groups, weight_version)
        hook = worker.actor.model.text_decoder.decoder.final_layernorm.weight.register_hook(lambda g: g * math.inf)
        metrics = update(plan, groups, weight_version)
        hook.remove()
        return metrics

    worker.actor.update = poisoned


@pytest.mark.parametrize("pp", [1, 2])
def test_a_gradient_that_is_not_finite_is_skipped_on_all_ranks(train, qwen, capfd, pp):
    keys = {"num_npus": 2, "pipeline_model_parallel_size": pp, "save_interval": 1}
    run = train(poison_one_rank_in_the_first_iteration, **keys).folder
    assert (column(run, "train/skipped_steps"), column(run, "train/optimizer_steps")) == ([1, 0], [0, 1])
    torch.testing.assert_close(initial(run / "iter_0000001"), initial(qwen()), atol=0, rtol=0)
    assert all(tensor.isfinite().all() for tensor in exported(run).values())
    assert "All ranks skipped 1 optimizer steps" in capfd.readouterr().err


def test_eval_agrees_with_the_validation_of_each_checkpoint(train, mixed_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(val_data_path=mixed_rows, eval_interval=1, save_interval=1, lr=0.01).folder
    for weights, accuracy in zip((run / "iter_0000001", run / "hf"), column(run, "val/accuracy")[1:], strict=True):
        output = CliRunner().invoke(app, ["eval", str(weights), "-k", "8", "--json"], catch_exceptions=False).stdout
        scores = json.loads(output)
        assert (scores["questions"], scores["accuracy"]["value"]) == (6, pytest.approx(accuracy))
        assert 0 < scores["avg@8"]["low"] < scores["avg@8"]["value"] < scores["avg@8"]["high"] < 0.6
        assert scores["avg@8"]["value"] < scores["pass@8"]["value"]
    assert list(tmp_path.glob("runs/eval/*/responses.jsonl"))


def test_the_profiler_and_the_peak_rate(train):
    run = train(profile_iterations=[2], device_tflops=0.5, max_tokens=3).folder
    (trace,) = run.glob("profiles/*/*")
    assert trace == run / "profiles/iteration_2/rank_0.json"
    assert any("backward" in event.get("name", "").lower() for event in json.loads(trace.read_text())["traceEvents"])
    line = metrics_of(run)[0]
    assert line["perf/mfu"] == pytest.approx(line["perf/flops"] / line["timing/all"] / 0.5e12)


def test_sampling_keys_act(train, tmp_path):
    def responses(name, **keys):
        run = train(**keys, save=tmp_path / name, train_iters=1, filter_groups_enable=False).folder
        return [[(sample["response"], sample["length"]) for sample in group["samples"]] for group in logged(run)]

    greedy = responses("k", top_k=1)
    assert all(len(set(group)) == 1 for group in greedy)
    assert responses("p", top_p=1e-6) == responses("m", min_p=1.0) == greedy
    assert {length for group in responses("long", ignore_eos=True, max_tokens=60) for _, length in group} == {60}

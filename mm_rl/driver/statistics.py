"""What is reported of an iteration's groups."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import get_args

from mm_rl.config.schema import Config
from mm_rl.config.settings.reward import NO_VERIFIER
from mm_rl.data.group import GroupShape, SampledVideo
from mm_rl.data.image_format import Size
from mm_rl.data.images import decode_image
from mm_rl.data.row import Row, Rows
from mm_rl.data.videos import open_video
from mm_rl.driver.dynamic_sampling import Batch
from mm_rl.driver.scheduler import ScoredGroup
from mm_rl.errors import RowError, RunError
from mm_rl.metrics import Metrics, mean_of, spread_of
from mm_rl.planning.flops import AuxiliaryFlops, Flops
from mm_rl.reporting.history import VIDEO_FRAMES, VIDEOS, LoggedGroup, LoggedSample, LoggedTurn, LoggedVideo
from mm_rl.rollout.messages import EnvironmentOutcome, Sampled, ToolOutcome, Transcript
from mm_rl.tools.calls import ToolResult


class RewardsFailed(RunError):
    pass


def check_rewards(groups: Iterable[ScoredGroup], config: Config, warn: Callable[[str], None]) -> None:
    rewards = [reward for group in groups for reward in group.results]
    # A verifier that fails gives its wrong score, so only a failed episode has a failure and no score.
    if lost := [reward for reward in rewards if reward.failure and not reward.is_scored]:
        cause = lost[0].failure_detail
        message = f"{len(lost)} of {len(rewards)} episodes failed and are not learned from. The first: {cause}"
        if len(lost) > config.reward.max_failure_share * len(rewards):
            raise RewardsFailed(
                f"{message}\nFix the environment, or raise {config.reward.key_of('max_failure_share')}."
            )
        warn(message)
        rewards = [reward for reward in rewards if reward.is_scored or not reward.failure]
    if failed := [reward for reward in rewards if reward.failure]:
        message = (
            f"{len(failed)} of {len(rewards)} rewards failed and count as wrong. The first: {failed[0].failure_detail}"
        )
        if len(failed) > config.reward.max_failure_share * len(rewards):
            raise RewardsFailed(f"{message}\nFix the verifier, or raise {config.reward.key_of('max_failure_share')}.")
        warn(message)
    if unscored := sum(not reward.is_scored for reward in rewards):
        warn(f"Every verifier returned None on {unscored} of {len(rewards)} responses, which are not learned from.")


def batch_metrics(batch: Batch, config: Config) -> Metrics:
    values: dict[str, list[float]] = defaultdict(list)
    for group, decision in batch.scored:
        values["reward/mean"] += group.rewards
        values["response_length/clip_ratio"] += group.sampled.truncated
        for name in ("filter/keep_rate", f"source/{group.data_source}/keep_rate"):
            values[name].append(decision == "kept")
        results = [] if NO_VERIFIER in config.reward.verifiers else group.results
        correct = [reward.correct for reward in results]
        for name in ("train/accuracy", f"source/{group.data_source}/accuracy"):
            values[name] += correct
        for reward in results:
            for name, score in reward.scores.items():
                if score is not None:
                    values[f"{name}_rewards/mean"].append(score)
            for name, value in reward.extras.items():
                values[f"reward/extra/{name}"].append(value)
        for transcript in group.sampled.transcripts:
            for name, listed in _episode_values(transcript, bool(config.agent.environment)).items():
                values[name] += listed
    filtered = Counter(decision for _, decision in batch.scored)
    failures = Counter(reward.failure for group, _ in batch.scored for reward in group.results)
    shapes = [group.sampled.shape for group, _ in batch.scored]
    return {
        **{name: mean for name, listed in values.items() for mean in mean_of(name, listed).values()},
        **spread_of("dapo/score", (reward for group in batch.kept for reward in group.rewards)),
        **spread_of("response_length", (length for shape in shapes for length in shape.response_lengths)),
        **spread_of("prompt_length", (shape.prompt_length for shape in shapes)),
        **{f"filter/{decision}": filtered[decision] for decision in ("kept", "all_right", "all_wrong", "all_equal")},
        "filter/surplus": batch.surplus,
        "reward/timeouts": failures["timeout"],
        "reward/errors": failures["error"],
        "train/num_gen_batches": math.ceil(batch.prompts_used / config.batch.prompts_per_round),
    }


def _episode_values(transcript: Transcript, has_environment: bool) -> dict[str, list[float]]:
    results = [turn for turn in transcript.turns if not isinstance(turn, str)]
    values: dict[str, list[float]] = {"episode/turns": [len(transcript.turns) - len(results)]}
    if has_environment:
        values["timing/environment_step"] = [result.seconds for result in results]
    else:
        values["episode/tool_calls"] = [len(results)]
        values["episode/tool_error_share"] = [one.failure == "error" for one in results if isinstance(one, ToolResult)]
        values["timing/tool_call"] = [result.seconds for result in results]
    outcomes = get_args(EnvironmentOutcome if has_environment else ToolOutcome)
    return values | {f"episode/outcome/{outcome}": [transcript.outcome == outcome] for outcome in outcomes}


def speed_metrics(
    batch: Batch, timings: Metrics, config: Config, flops: Flops, auxiliary: AuxiliaryFlops, peak: float
) -> Metrics:
    """Tokens per second and device. As in MindSpeed, each sample counts its prompt. `peak` is all devices' FLOP/s."""

    # The devices of external servers are not known, so their work is left out.
    served = bool(config.servers.addresses)
    devices = config.layout.ranks + config.placement.rollout_only_ranks

    def total(count: Callable[[GroupShape, Sequence[Size]], int], groups: Iterable[ScoredGroup]) -> int:
        return sum(count(group.sampled.shape, _tower_inputs(group.sampled)) for group in groups)

    def tokens(groups: Iterable[ScoredGroup]) -> float:
        shapes = (group.sampled.shape for group in groups)
        return sum(shape.prompt_length + n for shape in shapes for n in shape.response_lengths) / devices

    generated = tokens(group for group, _ in batch.scored)
    speeds = {"e2e_tps": generated / timings["timing/all"], "vllm_tps": generated / timings["timing/rollout"]}
    skips = config.loss.skips_zero_advantage and config.loss.estimator in ("grpo", "rloo")
    trained = [
        group for group in batch.kept if not skips or len(set(group.rewards)) > 1 or config.distillation.teachers
    ]
    needed = 0 if served else total(flops.forward, (group for group, _ in batch.scored))
    # While the critic warms up, the actor takes no step.
    needed += total(flops.update, trained) * config.batch.epochs * ("actor/lr" in timings)
    needed += sum(
        auxiliary(group.sampled.shape, _tower_inputs(group.sampled), group.data_source) for group in batch.kept
    )
    speeds |= {"perf/flops": needed, "perf/mfu": needed / timings["timing/all"] / peak}
    return speeds | ({"update_tps": tokens(batch.kept) / timings["timing/update"]} if batch.kept else {})


def _tower_inputs(sampled: Sampled) -> list[Size]:
    """The size of each image, and of each pair of frames."""
    pairs = (video.resized_size for video in sampled.videos for _ in video.indices[::2])
    return [*sampled.reward_inputs[0].resized_image_sizes, *pairs]


def _logged_videos(row: Row, videos: Sequence[SampledVideo]) -> list[LoggedVideo]:
    """A few of the frames that the model got, from the first to the last."""
    logged = []
    for number, (video, taken) in enumerate(zip(row.videos, videos, strict=False)):
        last = len(taken.indices) - 1
        places = sorted({round(step * last / (VIDEO_FRAMES - 1)) for step in range(VIDEO_FRAMES)})
        indices = [taken.indices[place] for place in places]
        frames = list(open_video(video, row.origin).frames(indices)) if number < VIDEOS else []
        shown = [(taken.times[place], frame) for place, frame in zip(places, frames, strict=False)]
        logged.append(LoggedVideo(taken.size, taken.resized_size, last + 1, shown))
    return logged


def _as_episode(sample: LoggedSample, transcript: Transcript, with_images: bool) -> LoggedSample:
    rewards = iter(transcript.rewards)
    turns = [
        LoggedTurn("model", turn, [], next(rewards, None))
        if isinstance(turn, str)
        else LoggedTurn("tool", turn.text, [decode_image(one, "A tool's result") for one in turn.images if with_images])
        for turn in transcript.turns
    ]
    return replace(sample, outcome=transcript.outcome, turns=turns)


def logged_samples(group: ScoredGroup, with_images: bool) -> list[LoggedSample]:
    sampled = group.sampled
    samples = [
        LoggedSample(given.raw_response, length, reward.score, shaped, reward.correct, reward.failure)
        for given, length, reward, shaped in zip(
            sampled.reward_inputs, sampled.shape.response_lengths, group.results, group.rewards, strict=True
        )
    ]
    if sampled.transcripts:
        samples = [_as_episode(*pair, with_images) for pair in zip(samples, sampled.transcripts, strict=True)]
    return samples


def logged_group(group: ScoredGroup, rows: Rows, kept: bool, with_images: bool = True) -> LoggedGroup | None:
    """None where this node's copy of the row is damaged although the worker's was not."""
    sampled, samples = group.sampled, logged_samples(group, with_images)
    try:
        row = sampled.observation.added_to(rows[sampled.request.row])
        images = [decode_image(source, row.origin) for source in row.images if with_images]
        videos = _logged_videos(row, sampled.videos) if with_images else []
    except RowError:
        return None
    return LoggedGroup(
        origin=row.origin,
        data_source=row.data_source,
        prompt="\n".join(f"{message['role']}: {message['content']}" for message in row.messages),
        answer=row.answer,
        kept=kept,
        images=images,
        resized_sizes=list(sampled.reward_inputs[0].resized_image_sizes) if with_images else [],
        samples=samples,
        videos=videos,
        weight_version=sampled.weight_version,
    )


def logged_groups(batch: Batch, rows: Rows, count: int) -> list[LoggedGroup]:
    """The first groups of a batch, kept ones before others."""
    first = sorted(batch.scored, key=lambda pair: pair[1] != "kept")[:count]
    return [logged for group, decision in first if (logged := logged_group(group, rows, decision == "kept"))]

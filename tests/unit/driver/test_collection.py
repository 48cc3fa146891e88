"""Dynamic sampling over recorded samples: what is picked depends on the draw order alone."""

import itertools
import random
from unittest import mock

import pytest
from support.material import recipe

from mm_rl.checkpoint.run_format import Progress
from mm_rl.data.sampler import Sampler
from mm_rl.data.skips import SkipTracker
from mm_rl.driver.dynamic_sampling import DynamicSampler
from mm_rl.driver.scheduler import ScoredGroup
from mm_rl.rewards.verifier import Reward
from mm_rl.rollout.messages import Sampled

ROWS = 50


class Recording:
    """Stands for the engine: each draw has its scores and its duration in ticks."""

    def __init__(self, seed, timing_seed):
        self._seed, self._timing, self._running = seed, random.Random(timing_seed), {}
        self.aborted = 0

    def scores(self, number):
        chance = random.Random(f"{self._seed} {number}")
        return [0.0, 0.3 + chance.random() * 0.7] if chance.random() < 0.5 else [chance.choice((0.0, 1.0))] * 2

    def advance(self, submit, abort):
        self.aborted += sum(self._running.pop(draw, None) is not None for draw in abort)
        self._running |= {draw: int(self._timing.paretovariate(1.2)) % 40 + 1 for draw in submit}
        done = [draw for draw, left in self._running.items() if left == 1]
        self._running = {draw: left - 1 for draw, left in self._running.items() if left > 1}
        grades = {draw: [Reward(s, s == 1, {"acc_for_dapo": s}) for s in self.scores(draw.number)] for draw in done}
        # The rewards always differ, as a length penalty makes them; the filter must not look at them.
        return [
            (draw, ScoredGroup(Sampled(draw, None, [], [], "pixels"), grades[draw], rewards=[0.0, -0.5]))
            for draw in done
        ]


def iterations(recording, count=4, **keys):
    config = recipe(load="unused", **{"global_batch_size": 8} | keys)
    collector = DynamicSampler(config, Sampler([ROWS], None, True, 0), ROWS, SkipTracker(ROWS, config.data, print))
    progress, batches = Progress(), []
    for _ in range(count):
        batches.append(batch := collector.collect(recording, progress, lambda: False))
        recording.advance((), list(recording._running))
        progress.draws = progress.data_position = progress.draws + batch.prompts_used
        progress.keep_rate = batch.keep_rate(progress.keep_rate)
    return batches


def numbers(batches):
    return [group.sampled.request.number for batch in batches for group in batch.kept]


@pytest.mark.parametrize("seed", range(10))
def test_streaming_and_rounds_pick_the_first_mixed_groups(seed):
    mixed = [number for number in range(200) if len(set(Recording(seed, 0).scores(number))) > 1]
    for timing, streaming in enumerate((True, True, False)):
        assert numbers(iterations(Recording(seed, timing), filter_groups_streaming=streaming)) == mixed[:32]


def test_only_streaming_aborts_and_neither_loses_a_prompt():
    for streaming in (True, False):
        batches = iterations(recording := Recording(0, 0), count=10, filter_groups_streaming=streaming)
        assert (recording.aborted > 0) == streaming
        assert sum(batch.surplus for batch in batches) > 0
        assert all(bool(g.sampled.group) == (verdict == "kept") for batch in batches for g, verdict in batch.scored)
        rows = [group.sampled.request.row for batch in batches for group, _ in batch.scored]
        assert sorted(rows[:ROWS]) == sorted(rows[ROWS : 2 * ROWS]) == list(range(ROWS))


def test_the_filters_keys():
    recording = Recording(0, 0)
    wide = [number for number in range(200) if max(recording.scores(number)) - min(recording.scores(number)) > 0.6]
    assert numbers(iterations(recording, filter_groups_min_spread=0.6, filter_groups_train_batch_size=3)) == wide[:12]
    assert numbers(iterations(recording, filter_groups_enable=False)) == list(range(32))
    (batch,) = iterations(recording, count=1, filter_groups_max_batches=1)
    assert (batch.prompts_used, len(batch.kept) < 8) == (8, True)


@pytest.mark.parametrize("filtered", [False, True])
def test_partial_rollout_begins_the_next_batch_and_redraws_what_grew_too_old(filtered):
    keys = {"use_integrated_worker": False, "partial_rollout": True, "filter_groups_enable": filtered}
    config, recording = recipe(load="unused", global_batch_size=8, train_iters=12, **keys), Recording(0, 0)
    collector = DynamicSampler(config, Sampler([ROWS], None, True, 0), ROWS, SkipTracker(ROWS, config.data, print))
    progress, batches, carried = Progress(), [], 0
    for iteration in range(12):
        # The update before this batch ends a few ticks into it.
        versions = itertools.chain([max(iteration - 1, 0)] * 3, itertools.repeat(iteration))
        batches.append(batch := collector.collect(recording, progress, lambda: False, versions.__next__))
        assert all(group.sampled.request.weight_version >= iteration - 1 for group in batch.kept)
        carried += len(recording._running)
        batch.advance(progress)
    wanted = [number for number in range(400) if not filtered or len(set(recording.scores(number))) > 1]
    assert numbers(batches) == wanted[:96]
    assert carried and bool(recording.aborted) == filtered


@pytest.mark.parametrize("bound", [1, 3])
def test_colocated_partial_rollout_takes_the_same_groups_in_fewer_steps(bound):
    def run(**keys):
        config = recipe(load="unused", global_batch_size=8, train_iters=24, filter_groups_enable=False, **keys)
        sampler = DynamicSampler(config, Sampler([ROWS], None, True, 0), ROWS, SkipTracker(ROWS, config.data, print))
        recording, progress, batches, steps = Recording(0, 0), Progress(), [], itertools.count()
        for iteration in range(24):
            version = (lambda: progress.iteration) if keys else None
            batches.append(batch := sampler.collect(recording, progress, lambda: next(steps) < 0, version))
            assert all(group.sampled.request.weight_version >= iteration - bound for group in batch.kept) or not keys
            batch.advance(progress)
        assert not recording.aborted and not recording._running
        return numbers(batches), next(steps)

    (whole, slow), (partial, fast) = run(), run(partial_rollout=True, max_staleness=bound)
    assert partial == whole == list(range(192))
    assert fast < slow / {1: 1.3, 3: 2}[bound]


@pytest.mark.parametrize("filtered", [False, True])
def test_a_batch_is_known_to_be_whole_exactly_when_it_needs_no_engine_step(filtered):
    keys = {"partial_rollout": True, "max_staleness": 3, "filter_groups_enable": filtered}
    config, recording = recipe(load="unused", global_batch_size=4, train_iters=60, **keys), Recording(0, 0)
    sampler = DynamicSampler(config, Sampler([ROWS], None, True, 0), ROWS, SkipTracker(ROWS, config.data, print))
    progress, known, without_steps = Progress(), [], []
    for _ in range(60):
        known.append(sampler.has_next_batch(progress))
        with mock.patch.object(recording, "advance", wraps=recording.advance) as advance:
            sampler.collect(recording, progress, lambda: False, lambda: progress.iteration).advance(progress)
        without_steps.append(not advance.called)
    assert known == without_steps and 5 < sum(known) < 55

"""The loop of supervised training: one optimizer step on each batch of rows."""

from collections.abc import Sequence

import numpy as np

from mm_rl.data.skips import Skip, SkipTracker
from mm_rl.driver.run import Run
from mm_rl.metrics import Metrics, spread_of, timed
from mm_rl.rollout.messages import GroupRequest, Sampled
from mm_rl.workers.actor import ActorGroup


def train_sft(run: Run, actor: ActorGroup) -> None:
    warned_of_cuts = False
    for metrics in run.iterations(lambda: _validation_loss(run, actor)):
        run.display.status("training")
        with timed(metrics, "all"):
            examples, rows_used = _next_batch(run, actor)
            metrics |= actor.update(examples, [np.ones(1)] * len(examples))
        run.warn_of_rows(examples)
        run.progress.iteration += 1
        run.progress.draws += rows_used
        run.progress.data_position += rows_used
        metrics |= _batch_metrics(examples, metrics["timing/all"], len(actor.workers.ranks))
        if metrics["response_length/clip_ratio"] and not warned_of_cuts:
            warned_of_cuts = True
            run.display.warn(f"Some answers lose their end at {run.config.sampling.key_of('max_tokens')}.")
        run.end_iteration(metrics)


def _next_batch(run: Run, actor: ActorGroup) -> tuple[list[Sampled], int]:
    """A full batch and the number of rows that it took, since a skipped row is replaced by the next."""
    examples, used = list[Sampled](), 0
    while numbers := range(used, used + run.config.groups_per_iteration - len(examples)):
        requests = [GroupRequest(n, run.rows.row_at(run.progress.data_position + n), 1, None) for n in numbers]
        examples += _load(actor, requests, run.skips)
        used = numbers.stop
    return examples, used


def _batch_metrics(examples: Sequence[Sampled], seconds: float, ranks: int) -> Metrics:
    prompts, answers = [one.shape.prompt_length for one in examples], [one.shape.loss_tokens[0] for one in examples]
    lengths = spread_of("prompt_length", prompts) | spread_of("response_length", answers)
    clipped = sum(one.truncated[0] for one in examples) / len(examples)
    return lengths | {"response_length/clip_ratio": clipped, "e2e_tps": sum(prompts + answers) / ranks / seconds}


def _validation_loss(run: Run, actor: ActorGroup) -> Metrics:
    """The loss on the validation rows, as the mean over all answers' tokens."""
    rows, size = range(len(run.context.dataset.validation)), run.config.groups_per_iteration
    logprob, tokens = 0.0, 0
    for first in rows[::size]:
        requests = [GroupRequest(row, row, 1, None, validation=True) for row in rows[first : first + size]]
        if examples := _load(actor, requests, run.validation_skips):
            logprob += actor.answers_logprob(examples)
            tokens += sum(one.shape.loss_tokens[0] for one in examples)
    return {"val/loss": -logprob / tokens}


def _load(actor: ActorGroup, requests: Sequence[GroupRequest], skips: SkipTracker) -> list[Sampled]:
    examples = []
    for request, example in zip(requests, actor.load_examples(requests), strict=True):
        if isinstance(example, Skip):
            skips.record(request.row, example)
        else:
            examples.append(example)
    return examples

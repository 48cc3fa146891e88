"""`mm-rl score`"""

import contextlib
import itertools
import json
import math
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mm_rl.errors import InputError, RunError
from mm_rl.reporting.terminal import printable

if TYPE_CHECKING:
    from mm_rl.config.settings.reward import RewardSettings
    from mm_rl.rewards.response_file import ResponseRow
    from mm_rl.rewards.verifier import Reward, RewardInput

_BATCH = 256
_FAILURES_SHOWN = 10


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rows of `response` and `answer`.")],
    verifier: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name or file.py:function; repeat it for a sum. [default: acc_for_dapo]"),
    ] = None,
    weight: Annotated[list[float] | None, typer.Option(help="One weight per verifier.")] = None,
    route: Annotated[list[str] | None, typer.Option(metavar="PATTERN=NAME", help="A route for by_data_source.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that one verifier may take for one row.")] = 10.0,
    processes: Annotated[int, typer.Option(min=1, max=256, help="Reward processes.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Rows at once for a judge or async reward.")] = 64,
    reward_kwargs: Annotated[
        list[str] | None,
        typer.Option(
            "--reward-kwargs", metavar="KEY=VALUE", help="A keyword argument for your functions, or a JSON object."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Makes the token ids for a function that reads them.")
    ] = None,
) -> None:
    """Score a file of responses; print a JSON line of `score` and `correct` for each."""
    from mm_rl.config.settings.reward import JUDGE, RewardSettings
    from mm_rl.rewards.catalog import reachable
    from mm_rl.rewards.pool import RewardPool
    from mm_rl.rewards.registry import check_routes, check_verifiers
    from mm_rl.rewards.response_file import read_responses
    from mm_rl.runtime.functions import split_name

    names = tuple(verifier or ["acc_for_dapo"])
    if weight and (len(weight) != len(names) or not all(map(math.isfinite, weight))):
        raise InputError(f"Give one finite --weight for each of the {len(names)} --verifier.")
    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout is {timeout}. Give a number of seconds above 0.")
    settings = RewardSettings.model_validate(
        {
            "verifiers": names,
            "weights": weight or None,
            "routes": _routes(route),
            "timeout": timeout,
            "cores": processes,
            "concurrency": concurrency,
            "function_kwargs": _keywords(reward_kwargs),
        }
    )
    with _naming_options(settings):
        check_verifiers(settings)
    for_functions = any(name == JUDGE or split_name(name) for name in reachable(names, settings.routes))
    with RewardPool(settings, _warn) as pool:
        needs = pool.needs if for_functions else frozenset()
        rows = list(read_responses(file, for_functions, needs, _warn))
        with _naming_options(settings):
            check_routes(settings, {row.sample.data_source for row in rows})
        samples = _with_tokens([row.sample for row in rows], needs, tokenizer)
        if pool.scores_groups:
            batches: Sequence[Sequence[int]] = _groups(rows)
            print(f"groups: {len(batches)}, of up to {max(map(len, batches))} responses", file=sys.stderr)
        else:
            batches = [range(start, min(start + _BATCH, len(rows))) for start in range(0, len(rows), _BATCH)]
        futures = [pool.submit([samples[index] for index in batch]) for batch in batches]
        rewards: dict[int, Reward] = {}
        printed = 0
        for batch, future in zip(batches, futures, strict=True):
            rewards.update(zip(batch, future.result(), strict=True))
            ready = list(itertools.takewhile(rewards.__contains__, itertools.count(printed)))
            print("".join(json.dumps(_line(rewards[index])) + "\n" for index in ready), end="", flush=True)
            printed += len(ready)
    _summarize([row.origin for row in rows], [rewards[index] for index in range(len(rows))])


def _warn(text: str) -> None:
    print(printable(f"warning: {text}"), file=sys.stderr)


@contextlib.contextmanager
def _naming_options(settings: "RewardSettings") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error)
        for field, option in (
            ("verifiers", "--verifier"),
            ("routes", "--route"),
            ("function_kwargs", "--reward-kwargs"),
        ):
            message = message.replace(settings.key_of(field), option)
        raise InputError(message) from None


def _groups(rows: "Sequence[ResponseRow]") -> list[list[int]]:
    """The rows of each group. Rows without a prompt are a group if they are adjacent and have one answer."""
    groups = defaultdict[str | int, list[int]](list)
    runs = itertools.groupby(enumerate(rows), lambda pair: (pair[1].sample.answer, pair[1].sample.data_source))
    for number, (_, run) in enumerate(runs):
        for index, row in run:
            groups[number if row.group is None else row.group].append(index)
    return list(groups.values())


def _with_tokens(samples: "list[RewardInput]", needs: Collection[str], model: str | None) -> "list[RewardInput]":
    """Fills in the token ids and lengths that a function reads and the rows lack."""

    def lacks(sample: "RewardInput") -> bool:
        unknown = (not getattr(sample, name) for name in ("token_ids", "response_length") if name in needs)
        return bool(sample.raw_response) and any(unknown)

    if not any(map(lacks, samples)):
        return samples
    if model is None:
        _warn(
            "A function reads token ids or their number, and the rows have none, so it gets one id per byte of text. "
            "For the scores of training, give --tokenizer or a column token_ids."
        )
    tokenizer = _load_tokenizer(model) if model else None

    def filled(sample: "RewardInput") -> "RewardInput":
        text = sample.raw_response
        ids = tokenizer.encode(text, add_special_tokens=False) if tokenizer else list(text.encode())
        return replace(sample, token_ids=ids, response_length=sample.response_length or len(ids))

    return [filled(sample) if lacks(sample) else sample for sample in samples]


def _load_tokenizer(model: str) -> Any:
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"--tokenizer {model} cannot be loaded ({cause}). Give an HF folder or a hub name.") from None


def _keywords(options: list[str] | None) -> dict[str, Any]:
    """Values are read as in a recipe's overrides."""
    if not options:
        return {}
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    keywords: dict[str, Any] = {}
    for option in options:
        name, equals, text = ("", "=", option) if option.lstrip().startswith("{") else option.partition("=")
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        except (yaml.YAMLError, OmegaConfBaseException):
            parsed = None
        if not equals or parsed is None or not (name or isinstance(parsed["value"], dict)):
            raise InputError(f"--reward-kwargs {option} is neither KEY=VALUE, with a YAML value, nor a JSON object.")
        keywords |= {name.strip(): parsed["value"]} if name else parsed["value"]
    return keywords


def _routes(options: list[str] | None) -> dict[str, str]:
    routes = {}
    for option in options or []:
        pattern, equals, name = option.partition("=")
        if not equals:
            raise InputError(f"--route {option} has no `=`. Write it as PATTERN=NAME.")
        routes[pattern] = name
    return routes


def _line(reward: "Reward") -> dict[str, Any]:
    line: dict[str, Any] = {"score": reward.score, "correct": reward.correct}
    if len(reward.scores) > 1 or not reward.is_scored:
        line["scores"] = reward.scores
    if reward.extras:
        line["extras"] = reward.extras
    if reward.failure:
        line |= {"failure": reward.failure, "failure_detail": reward.failure_detail}
    return line


def _summarize(origins: Sequence[str], rewards: "list[Reward]") -> None:
    failed = [(origin, reward) for origin, reward in zip(origins, rewards, strict=True) if reward.failure]
    for origin, reward in failed[:_FAILURES_SHOWN]:
        print(printable(f"{origin}: {reward.failure}: {reward.failure_detail}"), file=sys.stderr)
    kinds = Counter(reward.failure for reward in rewards)
    correct, mean = sum(reward.correct for reward in rewards), statistics.fmean(reward.score for reward in rewards)
    print(
        f"correct: {correct} of {len(rewards)} ({correct / len(rewards):.1%}); mean score: {mean:.4f}; "
        f"time-outs: {kinds['timeout']}; errors: {kinds['error']}",
        file=sys.stderr,
    )
    if kinds["error"] == len(rewards):
        raise RunError("Scoring failed on every row. Fix the cause shown above.")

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
    from mm_rl.rewards.attempt_file import FileAttempt
    from mm_rl.rewards.grade import Reward, RewardInput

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
    processes: Annotated[int, typer.Option(min=1, max=256, help="Grading processes.")] = 1,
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
    """Grade a file of responses; print a JSON line of `score` and `correct` for each."""
    from mm_rl.config.settings.reward import JUDGE, RewardSettings
    from mm_rl.rewards.attempt_file import read_attempts
    from mm_rl.rewards.pool import GradingPool
    from mm_rl.rewards.registry import check_routes, check_verifiers
    from mm_rl.rewards.routing import reachable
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
    with GradingPool(settings, _warn) as pool:
        needs = pool.needs if for_functions else frozenset()
        rows = list(read_attempts(file, for_functions, needs, _warn))
        with _naming_options(settings):
            check_routes(settings, {row.attempt.data_source for row in rows})
        attempts = _with_tokens([row.attempt for row in rows], needs, tokenizer)
        if pool.grades_groups:
            batches: Sequence[Sequence[int]] = _groups(rows)
            print(f"groups: {len(batches)}, of up to {max(map(len, batches))} responses", file=sys.stderr)
        else:
            batches = [range(start, min(start + _BATCH, len(rows))) for start in range(0, len(rows), _BATCH)]
        futures = [pool.submit([attempts[index] for index in batch]) for batch in batches]
        grades: dict[int, Reward] = {}
        printed = 0
        for batch, future in zip(batches, futures, strict=True):
            grades.update(zip(batch, future.result(), strict=True))
            ready = list(itertools.takewhile(grades.__contains__, itertools.count(printed)))
            print("".join(json.dumps(_line(grades[index])) + "\n" for index in ready), end="", flush=True)
            printed += len(ready)
    _summarize([row.origin for row in rows], [grades[index] for index in range(len(rows))])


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


def _groups(rows: "Sequence[FileAttempt]") -> list[list[int]]:
    """The rows of each group. Rows without a prompt are a group if they are adjacent and have one answer."""
    groups = defaultdict[str | int, list[int]](list)
    runs = itertools.groupby(enumerate(rows), lambda pair: (pair[1].attempt.answer, pair[1].attempt.data_source))
    for number, (_, run) in enumerate(runs):
        for index, row in run:
            groups[number if row.group is None else row.group].append(index)
    return list(groups.values())


def _with_tokens(attempts: "list[RewardInput]", needs: Collection[str], model: str | None) -> "list[RewardInput]":
    """Fills in the token ids and lengths that a function reads and the rows lack."""

    def lacks(attempt: "RewardInput") -> bool:
        unknown = (not getattr(attempt, name) for name in ("token_ids", "response_length") if name in needs)
        return bool(attempt.raw_response) and any(unknown)

    if not any(map(lacks, attempts)):
        return attempts
    if model is None:
        _warn(
            "A function reads token ids or their number, and the rows have none, so it gets one id per byte of text. "
            "For the scores of training, give --tokenizer or a column token_ids."
        )
    tokenizer = _load_tokenizer(model) if model else None

    def filled(attempt: "RewardInput") -> "RewardInput":
        text = attempt.raw_response
        ids = tokenizer.encode(text, add_special_tokens=False) if tokenizer else list(text.encode())
        return replace(attempt, token_ids=ids, response_length=attempt.response_length or len(ids))

    return [filled(attempt) if lacks(attempt) else attempt for attempt in attempts]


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


def _line(grade: "Reward") -> dict[str, Any]:
    line: dict[str, Any] = {"score": grade.score, "correct": grade.correct}
    if len(grade.scores) > 1 or not grade.is_scored:
        line["scores"] = grade.scores
    if grade.extras:
        line["extras"] = grade.extras
    if grade.failure:
        line |= {"failure": grade.failure, "failure_detail": grade.failure_detail}
    return line


def _summarize(origins: Sequence[str], grades: "list[Reward]") -> None:
    failed = [(origin, grade) for origin, grade in zip(origins, grades, strict=True) if grade.failure]
    for origin, grade in failed[:_FAILURES_SHOWN]:
        print(printable(f"{origin}: {grade.failure}: {grade.failure_detail}"), file=sys.stderr)
    kinds = Counter(grade.failure for grade in grades)
    correct, mean = sum(grade.correct for grade in grades), statistics.fmean(grade.score for grade in grades)
    print(
        f"correct: {correct} of {len(grades)} ({correct / len(grades):.1%}); mean score: {mean:.4f}; "
        f"time-outs: {kinds['timeout']}; errors: {kinds['error']}",
        file=sys.stderr,
    )
    if kinds["error"] == len(grades):
        raise RunError("Grading failed on every row. Fix the cause shown above.")

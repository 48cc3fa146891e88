"""Checking a recipe's verifiers before a run starts."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from mm_rl.config.settings.reward import ENVIRONMENT, JUDGE, RewardSettings
from mm_rl.errors import InputError
from mm_rl.rewards.catalog import BUILT_IN, ROUTER, reachable, resolve
from mm_rl.rewards.queues import RewardProcess
from mm_rl.rewards.verifiers.llm_judge import Endpoint
from mm_rl.runtime.functions import split_name
from mm_rl.runtime.process import trial

_LEFT_OUT = {"acc": "MindSpeed's `acc` is not supported; `acc_for_dapo` and `math_17k_acc` score the same answers"}


def check_verifiers(settings: RewardSettings, data_sources: Iterable[str] = ()) -> None:
    """Raises InputError unless every verifier loads and each of these data sources has one."""
    check_names(settings)
    check_routes(settings, data_sources)
    unused = set(settings.function_kwargs)
    if functions := [name for name in reachable(settings.verifiers, settings.routes) if split_name(name)]:
        # In a process of its own, so that what the user's files import or change stays out of the trainer.
        with trial(RewardProcess(Path.cwd())) as process:
            unused -= {key for own in process.load_verifiers(functions, settings).values() for key in own.keywords}
    if unused:
        raise InputError(
            f"{settings.key_of('function_kwargs')} has {', '.join(sorted(unused))}, which no function of yours in "
            f"{settings.key_of('verifiers')} takes. Correct the name, or remove it."
        )


def check_routes(settings: RewardSettings, data_sources: Iterable[str]) -> None:
    if ROUTER in settings.verifiers:
        unrouted = sorted({source for source in data_sources if not resolve(ROUTER, source, settings.routes)})
        if unrouted:
            raise InputError(
                f"{ROUTER} has no verifier for the data_source {', '.join(map(repr, unrouted[:10]))}. "
                f"Add a route to {settings.key_of('routes')}; the route `default` takes every source without one."
            )


def check_names(settings: RewardSettings) -> None:
    """The checks that run none of the user's code."""
    verifiers_key, routes_key = settings.key_of("verifiers"), settings.key_of("routes")
    if settings.weights is not None and len(settings.weights) != len(settings.verifiers):
        raise InputError(f"{settings.key_of('weights')} needs one weight for each name in {verifiers_key}.")
    for name in settings.verifiers:
        if settings.verifiers.count(name) > 1:
            raise InputError(f"{verifiers_key} lists {name!r} twice. List it once, with the sum of the weights.")
        if name not in (ROUTER, ENVIRONMENT):
            _check_name(name, verifiers_key)
    if settings.routes and ROUTER not in settings.verifiers:
        raise InputError(f"{routes_key} is used only by the verifier {ROUTER}. Add that to {verifiers_key}.")
    for pattern, name in settings.routes.items():
        if name == ROUTER:
            raise InputError(f"{routes_key}: {pattern!r} routes to {ROUTER} itself. Name the verifier that scores it.")
        _check_name(name, f"{routes_key}[{pattern!r}]")
    if JUDGE in reachable(settings.verifiers, settings.routes):
        Endpoint.of(settings)


def _check_name(name: str, key: str) -> None:
    if target := split_name(name):
        if not target[0].is_file():
            raise InputError(f"{key}: there is no file {target[0].absolute()}. Paths start at the working directory.")
    elif name in _LEFT_OUT:
        raise InputError(f"{key}: {_LEFT_OUT[name]}.")
    elif name not in BUILT_IN:
        known = [*BUILT_IN, ROUTER]
        nearest = difflib.get_close_matches(name.lower(), known, n=1)
        fix = f"Did you mean {nearest[0]!r}?" if nearest else f"Use `file.py:function` or one of {', '.join(known)}."
        raise InputError(f"{key}: there is no verifier {name!r}. {fix}")

import contextlib
import functools
import gc
import os
from pathlib import Path

import pytest

# The models are tiny, and the thread count changes the rounding.
os.environ.setdefault("MM_RL_THREADS", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two pytest processes, since one leaves a core idle while it waits. On an accelerator, tests need all devices."""
    from mm_rl.platform.detect import platform_name

    return 2 if platform_name() == "cpu" else 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Distributed tests stay together, so that their workers start once in each pytest process. No file is split."""
    distributed = Path(__file__).with_name("distributed")
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            group = "distributed" if item.path.is_relative_to(distributed) else item.path.stem
            # The other process takes these, which evens out the two.
            group = "training" if item.path.is_relative_to(distributed / "training") else group
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    # The imported stack would take each later collection half a second.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if "workers" in item.funcargs:
        from ray import cloudpickle

        # Workers can import `support`, but not the test modules.
        cloudpickle.register_pickle_by_value(item.module)
    try:
        return (yield)
    except BaseException as error:
        if "workers" in item.funcargs and not isinstance(error, AssertionError | pytest.skip.Exception):
            item.funcargs["workers"].discard()
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    workers = (item.funcargs or {}).get("workers")
    result = yield
    # Between files only, since a file's fixtures may hold workers.
    if workers and nextitem and nextitem.path != item.path:
        workers.discard_if_grown()
    return result


@pytest.fixture(autouse=True)
def _free_devices(request):
    """Shared workers hold their devices, which a test that starts its own run would wait for."""
    from mm_rl.platform.detect import platform_name

    if platform_name() != "cpu" and "workers" not in request.fixturenames:
        request.getfixturevalue("workers").discard()


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    from support.workers import SharedWorkers

    shared = SharedWorkers(tmp_path_factory.mktemp("worker_logs"))
    yield shared
    shared.close()


@pytest.fixture
def on_shared_workers(workers):
    """After on_shared_workers(), runs and evaluations borrow the shared workers. Each runs `sabotage` once built."""
    with contextlib.ExitStack() as stack:
        yield lambda sabotage=None: stack.enter_context(workers.lending(sabotage))


@pytest.fixture
def before_update(workers):
    """before_update(function) has the driver call `function(iteration, groups)` as it sends each update of a run.

    `groups` are the first DP rank's, in the order of the batch, without those whose advantages are all zero.
    """
    import ray

    from mm_rl.workers.actor import ActorWorker

    def add(function):
        def watch(method, rank, *arguments):
            if method is ActorWorker.update and rank == 0:
                _, references, weight_version = arguments
                function(weight_version + 1, ray.get([references[number] for number in sorted(references)]))

        workers.watchers.append(watch)

    yield add
    workers.watchers.clear()


@pytest.fixture
def train(on_shared_workers, tmp_path, qwen, mixed_rows):
    """train(key=value, ...) is `mm_rl.train` on the shared workers, by default with a reward that is a coin."""
    from support.material import COIN, recipe

    import mm_rl

    def run(sabotage=None, **values):
        on_shared_workers(sabotage)
        defaults = {"load": qwen(), "data_path": mixed_rows, "save": tmp_path / "run", "lr": 1e-3}
        return mm_rl.train(recipe(**defaults | {"verifier_function": [COIN]} | values))

    return run


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """qwen(tied=..., num_hidden_layers=...) is the HF folder of a tiny random model."""
    from support.material import write_qwen

    return functools.cache(lambda **options: write_qwen(tmp_path_factory.mktemp("qwen"), **options))


@pytest.fixture(scope="session")
def mixed_rows(tmp_path_factory):
    """Six rows with one, no, two, one, one and no images."""
    from support.material import write_mixed_rows

    return write_mixed_rows(tmp_path_factory.mktemp("rows"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, num_hidden_layers=...) is the HF folder of a tiny random model."""
    from support.families import write_family

    return functools.cache(lambda family, **config: write_family(family, tmp_path_factory.mktemp(family), **config))


@pytest.fixture(scope="session")
def rows_for(mixed_rows, tmp_path_factory):
    """rows_for(family) is six rows, some with images if the family takes them."""
    from support.families import WITH_IMAGES
    from support.material import write_mixed_rows

    text_rows = write_mixed_rows(tmp_path_factory.mktemp("text_rows"), (0,) * 6)
    return lambda family: mixed_rows if family in WITH_IMAGES else text_rows


@pytest.fixture
def on_platform():
    """After on_platform(name), this process takes itself to be on that platform."""
    from mm_rl.platform.detect import as_platform, current_platform

    with contextlib.ExitStack() as stack:

        def enter(name):
            stack.callback(current_platform.cache_clear)
            stack.enter_context(as_platform(name))
            current_platform.cache_clear()

        yield enter


@pytest.fixture
def closing():
    """closing(thing) returns it, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture(scope="session")
def served_model(qwen):
    """The assets and the prompt encoder."""
    from support.material import recipe

    from mm_rl.models.assets import find_assets, load_prompt_encoder

    config = recipe(load=qwen())
    return find_assets(config.model), load_prompt_encoder(config.model, config.data)


@pytest.fixture
def served_recipe(qwen, tmp_path):
    """served_recipe(*servers, key=value, ...) is the rollout's part of a recipe."""
    from support.material import recipe

    from mm_rl.config.roles import RolloutConfig

    def build(*servers, behind=(), **values):
        addresses, controlled = ([getattr(one, "address", one) for one in group] for group in (servers, behind))
        defaults = {"load": qwen(), "save": tmp_path / "run", "use_integrated_worker": False, "server_timeout": 60}
        return RolloutConfig.of(recipe(servers=addresses, control_servers=controlled, **defaults | values))

    return build


@pytest.fixture
def server(closing, served_model):
    """server(fact=value, ...) is a mock that otherwise suits `served_recipe`."""
    from support.mock_servers import MockServer

    model = served_model[0].architecture
    fit = {"context": 204, "max_sequences": 4, "dtype": "float32", "logprobs_mode": "processed_logprobs"}
    fit |= {"vocabulary": model.vocabulary, "hidden": model.decoder.hidden, "unsupported": [], "image_fields": {}}
    return lambda **facts: closing(MockServer(fit | facts))

import contextlib
import functools

import pytest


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


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    from support.workers import SharedWorkers

    shared = SharedWorkers(tmp_path_factory.mktemp("worker_logs"))
    yield shared
    shared.close()


@pytest.fixture
def train(workers, monkeypatch, tmp_path, qwen, mixed_rows):
    """train(key=value, ...) is `mm_rl.train` on the shared workers, by default with a reward that is a coin."""
    from support.material import COIN, recipe

    import mm_rl

    def run(sabotage=None, **values):
        def borrow(config, *_):
            group = workers.of(config)
            if sabotage:
                group.run_on(range(config.layout.ranks), sabotage)
            return contextlib.nullcontext(group)

        defaults = {"load": qwen(), "data_path": mixed_rows, "save": tmp_path / "run", "lr": 1e-3}
        workers.start_ray()
        monkeypatch.setattr("mm_rl.trainer.run.WorkerGroup", borrow)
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

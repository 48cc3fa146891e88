import functools

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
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

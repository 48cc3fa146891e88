import contextlib

import pytest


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
    from support.material import recipe

    def build(*servers, behind=(), **values):
        addresses, controlled = ([getattr(one, "address", one) for one in group] for group in (servers, behind))
        defaults = {"load": qwen(), "save": tmp_path / "run", "use_integrated_worker": False, "server_timeout": 60}
        return recipe(servers=addresses, control_servers=controlled, **defaults | values)

    return build


@pytest.fixture
def server(closing, served_model):
    """server(fact=value, ...) is a mock that otherwise suits `served_recipe`."""
    from mock_servers import MockServer

    model = served_model[0].architecture
    fit = {"context": 204, "max_sequences": 4, "dtype": "float32", "logprobs_mode": "processed_logprobs"}
    fit |= {"vocabulary": model.vocabulary, "hidden": model.decoder.hidden, "unsupported": [], "image_fields": {}}
    return lambda **facts: closing(MockServer(fit | facts))

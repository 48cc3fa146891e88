"""The preflight of external engines."""

import re
from dataclasses import replace
from unittest import mock

import aiohttp
import pytest
from aiohttp import web
from support.mock_servers import MockProxy

from mm_rl.errors import InputError
from mm_rl.rollout.served import checks
from mm_rl.rollout.served.checks import check_servers
from mm_rl.rollout.served.client import read_addresses


def refusal(config):
    with pytest.raises(InputError) as caught:
        check_servers(config)
    return str(caught.value)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        *((host, "listen but not be reached") for host in ("0.0.0.0:8000", "http://[::]:1", "0:1", "[::ffff:0:0]:1")),
        *((text, "not an address") for text in ("", "ftp://a", "a:port", "a:99999", "a:0", "a b", "http://[1", "a..b")),
        ("http://me:sesame@a:1", "VLLM_API_KEY"),
        ("http://a:1/?key=sesame", "VLLM_API_KEY"),
        ("sesame:sesame", "not an address"),
    ],
)
def test_a_bad_address_is_refused_before_any_connection(address, message, served_recipe, monkeypatch):
    monkeypatch.setattr(aiohttp, "ClientSession", lambda **_: pytest.fail("about to connect"))
    said = refusal(served_recipe("127.0.0.1:1", address))
    assert said.startswith("Entry 2 of generate_config.servers") and message in said and "sesame" not in said
    assert "Entry 1 of generate_config.control_servers" in refusal(served_recipe("127.0.0.1:1", behind=[address]))


def test_addresses_are_read_as_users_write_them(served_recipe):
    config = served_recipe("Node_1:8000", "https://node/llm/v1/", "[::1]:80")
    assert read_addresses(config.servers) == (["http://node_1:8000", "https://node/llm", "http://[::1]:80"], [])
    with pytest.raises(InputError, match="twice"):
        read_addresses(served_recipe("a:1", "http://a:1/v1").servers)


@pytest.mark.parametrize(
    ("facts", "problem", "cure"),
    [
        ({"context": 203}, "context of 203 tokens, and the recipe needs 204", "--max-model-len 204"),
        ({"dtype": "bfloat16"}, "computes in bfloat16", "--dtype float32"),
        ({"logprobs_mode": "raw_logprobs"}, "raw_logprobs", "--logprobs-mode processed_logprobs"),
        ({"max_sequences": 3}, "a group has 4", "--max-num-seqs 16"),
        ({"hidden": 8}, "another model", "qwen"),
        ({"unsupported": ["quantization"]}, "uses quantization", "vllm"),
        ({"context": None}, "another version of mm_rl", "vllm"),
    ],
)
def test_an_unfit_server_is_named_with_the_command_that_suits(facts, problem, cure, server, served_recipe):
    unfit = server(**facts)
    said = refusal(served_recipe(server(), unfit))
    assert re.fullmatch(
        f"{unfit.address} .*{problem}.*`vllm serve`.*{cure}.* --host 127.0.0.1 --port {unfit.port}", said
    )


def test_a_server_that_is_stock_locked_or_down(server, served_recipe):
    config = served_recipe(mock := server())
    check_servers(config)
    mock.on["/v1/models"] = lambda _: web.Response(status=401)
    assert "Set VLLM_API_KEY" in refusal(config)
    mock.on["mm_rl_facts"] = lambda _: web.Response(status=500, text="Method 'mm_rl_facts' is not implemented.")
    assert "started without --worker-extension-cls" in refusal(config)
    mock.on["mm_rl_facts"] = lambda _: web.Response(status=404)
    assert re.search("lacks the routes.*control_servers.*with: VLLM_SERVER_DEV_MODE=1 ", refusal(config))
    mock.stop()
    assert re.search("cannot be reached.*vllm serve", refusal(config))


def test_a_proxy_needs_only_to_be_there(server, served_recipe, closing):
    pair = server(), server()
    proxy = closing(MockProxy(*pair))
    check_servers(served_recipe(proxy, behind=pair))
    assert "partial_rollout" in refusal(served_recipe(proxy, behind=pair, partial_rollout=True))
    assert "needs its proxy" in refusal(served_recipe(behind=pair))
    proxy.stop()
    assert "Start the proxy" in refusal(served_recipe(proxy, behind=pair))
    pair[1].facts["context"] = 1
    assert refusal(served_recipe(proxy, behind=pair)).startswith(pair[1].address)


def test_the_servers_command_follows_the_engines_keys(served_recipe, served_model, on_platform):

    def command(assets=served_model[0], **values):
        return checks.serve_command(served_recipe("a:1", **values), assets, served_model[1], "127.0.0.1", 1)

    assert " --no-async-scheduling" in command() and "moe-backend" not in command()
    assert " --async-scheduling" in command(async_scheduling=True)
    given = {"block_size": 64, "enable_prefix_caching": False, "compilation_config": {"mode": 0}}
    assert """--block-size 64 --no-enable-prefix-caching --compilation-config '{"mode":0}'""" in command(
        engine_kwargs=given
    )
    on_platform("cuda")
    model = served_model[0].architecture
    with_experts = mock.Mock(wraps=served_model[0], **vars(served_model[0]))
    with_experts.architecture = replace(model, decoder=replace(model.decoder, experts=mock.Mock()))
    assert "--moe-backend triton" in command(with_experts)

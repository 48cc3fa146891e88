"""Whether the servers can do this recipe's rollout, before a worker starts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from mm_rl.config.roles import RolloutConfig
from mm_rl.config.settings.layout import DisaggregationSettings
from mm_rl.errors import InputError
from mm_rl.models.assets import Assets, find_assets, load_prompt_encoder
from mm_rl.rollout.served.addresses import KEY_VARIABLE, read_addresses
from mm_rl.rollout.served.client import BadStatus, Client, Failure
from mm_rl.rollout.served.requirements import examine, serve_command

_SECONDS = 60.0


def check_servers(config: RolloutConfig) -> None:
    settings = config.servers
    addresses, controlled = read_addresses(settings)
    if controlled and not addresses:
        raise InputError(f"{settings.key_of('controlled')} needs its proxy. Give it in {settings.key_of('addresses')}.")
    if controlled and config.partial_rollout:
        raise InputError(
            "vLLM cannot change weights while a prompt's cache is on its way from prefill to decode. Set "
            f"{DisaggregationSettings.key_of('partial_rollout')} to false, or remove {settings.key_of('controlled')}."
        )
    if addresses:
        assets = find_assets(config.model, weights_may_be_absent=True)
        # In a thread, because the caller's may have an event loop, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _visit(config, assets, addresses, controlled)).result()


async def _visit(config: RolloutConfig, assets: Assets, addresses: list[str], controlled: list[str]) -> None:
    client, seconds = Client(), min(config.servers.timeout, _SECONDS)
    try:
        for address in controlled or addresses:
            try:
                await examine(client, address, config, assets, seconds)
                # Unlike the control routes, this one asks for the key.
                await client.call(address, "/v1/models", seconds)
            except Failure as failure:
                raise InputError(f"{failure}. {_cure(failure, address, config, assets)}") from None
        for address in addresses if controlled else ():
            try:
                await client.knock(address, seconds)
            except Failure as failure:
                key = config.servers.key_of("addresses")
                raise InputError(f"{failure}. Start the proxy, or correct {key}.") from None
    finally:
        await client.close()


def _cure(failure: Failure, address: str, config: RolloutConfig, assets: Assets) -> str:
    if isinstance(failure, BadStatus) and failure.status in (401, 403):
        return f"Set {KEY_VARIABLE} to the server's key."
    parts = urlsplit(address)
    command = serve_command(
        config, assets, load_prompt_encoder(config.model, config.data, assets), str(parts.hostname), parts.port or 8000
    )
    proxy = f"If it is a proxy, list its servers in {config.servers.key_of('controlled')}. Otherwise start"
    lacks_routes = "VLLM_SERVER_DEV_MODE" in str(failure) and not config.servers.controlled
    return f"{proxy if lacks_routes else 'Start'} `vllm serve` there with: {command}"

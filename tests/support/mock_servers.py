"""Loopback stand-ins for `vllm serve` with our extension, and for a prefill/decode proxy.

A mock's "weights" are one number, read from the folder. Every token that it samples is that number.
"""

import asyncio
import json
import threading
from pathlib import Path

import aiohttp
from aiohttp import web
from safetensors.numpy import load_file

INITIAL = 99


class Mock:
    """`on[path]` may hold a function of the body, which runs first and may give the answer."""

    def __init__(self):
        self.calls, self.on, self.port, self.headers = [], {}, 0, None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._runner = None
        self.start()

    def start(self):
        async def start():
            self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
            self.port = self._runner.addresses[0][1]

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        self.address = f"http://127.0.0.1:{self.port}"

    def stop(self):
        if self._runner:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._runner = None

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _handle(self, request):
        content = await request.content.read()
        body = json.loads(content) if content else {}
        name = body["method"] if request.path == "/collective_rpc" else request.path
        self.calls.append(body.get("method", request.path_qs))
        self.headers = request.headers
        answer = self.on[name](body) if name in self.on else None
        if answer is None:
            answer = await self.answer(name, body)
        return answer if isinstance(answer, web.Response) else web.json_response(answer)


class MockServer(Mock):
    def __init__(self, facts):
        self.facts, self.sampled, self.running = facts, [], 0
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.forget()
        super().__init__()

    def forget(self):
        """A restart that breaks no connection."""
        self.weights, self.stamp = INITIAL, None

    async def answer(self, name, body):
        match name:
            case "mm_rl_facts":
                return {"results": [self.facts]}
            case "mm_rl_stamp":
                return {"results": [{"stamp": self.stamp}]}
            case "mm_rl_load":
                self.weights = int(load_file(Path(body["kwargs"]["folder"]) / "model.safetensors")["number"][0])
                previous, self.stamp = self.stamp, body["kwargs"]["stamp"]
                return {"results": [{"stamp": previous}]}
            case "/v1/completions":
                return await self._sample(body)
        return {}

    async def _sample(self, body):
        first = self.weights
        self.sampled.append((first, body))
        self.running += 1
        try:
            while not self.may_answer.is_set():
                await asyncio.sleep(0.002)
        finally:
            self.running -= 1
        # The log-prob tells the seed.
        choices = [
            {
                "index": index,
                "token_ids": [first, self.weights],
                "logprobs": {"token_logprobs": [-float((body["seed"] or 0) + index)] * 2},
                "finish_reason": "length" if body["max_tokens"] == 2 else "stop",
            }
            for index in range(body["n"])
        ]
        return {"choices": choices[::-1]}


class MockProxy(Mock):
    """Like vLLM's example: one token from the prefill server, then the answer from the decode server."""

    def __init__(self, prefill, decode):
        self._prefill, self._decode = prefill, decode
        super().__init__()

    async def answer(self, name, body):
        if name == "/v1/completions":
            one_token = body | {"max_tokens": 1}
        elif name == "/inference/v1/generate":
            one_token = body | {"sampling_params": body["sampling_params"] | {"max_tokens": 1}}
        else:
            return web.Response(status=404)
        try:
            async with aiohttp.ClientSession() as session:
                async with session.post(self._prefill.address + name, json=one_token) as prefilled:
                    first = (await prefilled.json())["choices"][0]["token_ids"][0]
                async with session.post(self._decode.address + name, json=body) as decoded:
                    answer = await decoded.json()
        except aiohttp.ClientError:
            return web.Response(status=502)
        # So that the answer shows the weights of both.
        answer["choices"][0]["token_ids"][0] = first
        return answer

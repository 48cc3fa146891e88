"""What the extension reports from inside a server."""

from unittest import mock

from support.material import recipe

from mm_rl.platform.detect import as_platform


def test_a_server_on_ascend_reports_async_scheduling_as_unsupported(workers, qwen):
    def unsupported(_):
        from mm_rl.rollout.served import extension

        server, found = extension.Extension(), []
        server.vllm_config = config = mock.Mock(speculative_config=None, lora_config=None)
        config.parallel_config.pipeline_parallel_size = config.parallel_config.data_parallel_size = 1
        config.model_config.quantization = None
        for name, on in (("ascend", True), ("ascend", False), ("cuda", True)):
            config.scheduler_config.async_scheduling = on
            with as_platform(name), mock.patch.multiple(extension, _image_fields=id, Facts=mock.DEFAULT) as new:
                server.mm_rl_facts()
            found.append(new["Facts"].call_args.kwargs["unsupported"])
        return found

    assert workers.of(recipe(load=qwen())).run_on([0], unsupported) == [[["async scheduling on Ascend"], [], []]]

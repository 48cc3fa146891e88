raise AssertionError("vllm-ascend patches the process when it is imported, so only vLLM may import it")

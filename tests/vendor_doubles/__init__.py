"""Stand-ins for torch_npu, MindSpeed, vllm-ascend and CUDA's flash attention. They run on the CPU.

Each refuses what its original's documentation or source rules out, computes the documented maths,
and has the side effects that were read in the original. Passing with them is no run on a device.
"""

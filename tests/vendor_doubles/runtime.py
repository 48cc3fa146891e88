"""`torch.npu` or `torch.cuda`, with a count of the device's free memory."""

import torch

TOTAL = 64 * 2**30


class Runtime:
    def __init__(self, devices=1):
        self.devices, self.current = devices, None
        self.free, self.cached, self.peak = TOTAL // 2, 0, 0
        self.stream = None
        self.busy = False
        """Kernels may still be running."""

    def is_available(self):
        # Keeps transformers and vLLM, which share the process, on the CPU.
        return False

    def device_count(self):
        return self.devices

    def set_device(self, device):
        assert torch.device(device).index < self.devices
        self.current = device

    class Stream:
        pass

    def set_stream(self, stream):
        self.stream = stream

    def synchronize(self):
        self.busy = False

    def empty_cache(self):
        self.free, self.cached = self.free + self.cached, 0

    def mem_get_info(self):
        return self.free, TOTAL

    def max_memory_allocated(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = 0

    def counting_resize(self):
        """For `UntypedStorage.resize_`: what it frees stays in the allocator's cache."""
        resize = torch.UntypedStorage.resize_

        def counted(storage, size):
            self.cached += max(storage.nbytes() - size, 0)
            self.free -= max(size - storage.nbytes(), 0)
            return resize(storage, size)

        return counted

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys, threading
from mm_rl.platform.patches.torch_on_cpu import kept_heap

def passes():
    for _ in range(10):
        blocks = [b"x" * 2**22 for _ in range(25)]
        del blocks

if sys.argv[1] == "patched":
    kept_heap()
thread = threading.Thread(target=passes)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
thread.start()
thread.join()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the patch is for glibc")
def test_a_second_pass_faults_no_memory_in():
    plain, patched = (
        int(subprocess.check_output([sys.executable, "-c", PROGRAM, way])) for way in ("plain", "patched")
    )
    assert patched < plain / 3

"""What runs inside the sandbox. It is passed as text, since mm_rl is out of sight there.

It reads one JSON request, takes on the limits, says so on its report pipe, and only then runs the code.
"""

import ast
import json
import linecache
import os
import resource
import sys

_FILE = "<code>"


def main() -> None:
    request = json.load(sys.stdin)
    with open("/proc/self/oom_score_adj", "w") as file:  # noqa: PTH123 (importing pathlib would slow every call)
        file.write("1000")  # a machine short of memory kills this before a worker
    if os.getpid() == 1 and request["user"] is None:
        import ctypes

        # PR_SET_DUMPABLE: the code has this user too, and must not reach into a process that has no limits.
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
    if os.getpid() == 1 and (child := os.fork()):
        os.close(request["report"])
        _reap_until(child)
    if request["user"] is not None:
        os.chmod(".", 0o1777)  # noqa: PTH101
        os.setuid(request["user"])
    for name, limit in request["limits"].items():
        hard = resource.getrlimit(getattr(resource, name))[1]
        resource.setrlimit(
            getattr(resource, name), (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2
        )
    os.nice(5)
    os.write(request["report"], b"ready")
    os.close(request["report"])
    try:
        _run(request["code"])
    except Exception as error:
        import traceback

        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != _FILE:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


def _reap_until(child: int) -> None:
    """Reaps children as the sandbox's first process. Bubblewrap's own would stay a zombie in many containers."""
    while (ended := os.wait())[0] != child:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)


def _run(code: str) -> None:
    linecache.cache[_FILE] = (len(code), None, code.splitlines(keepends=True), _FILE)
    # A module of its own as `__main__`, where pickle and multiprocessing look for the code's functions.
    module = sys.modules["__main__"] = type(sys)("__main__")
    tree = ast.parse(code, _FILE)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, _FILE, "exec"), vars(module))
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), _FILE, "eval"), vars(module))
        if value is not None:
            print(value)


if __name__ == "__main__":
    main()

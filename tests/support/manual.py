"""The manual's own examples, as files that a recipe can name."""

import re

from support.material import ROOT


def algorithm_example(folder, function):
    """Writes the block of docs/algorithms.md that defines the function. Returns its `file.py:function`."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/algorithms.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if f"def {function}(" in block)
    assert len(block.splitlines()) < 30
    (path := folder / f"{function}.py").write_text(block)
    return f"{path}:{function}"

"""The folders from which servers read their weights."""

import pytest
import torch
from safetensors.torch import load_file
from support import oracle

from mm_rl.errors import RunError
from mm_rl.sync.folder import write_version


@pytest.fixture
def write(served_recipe, served_model):
    def write(version, tensors=None, **values):
        tensors = tensors or [("number", torch.ones(1))]
        return write_version(tensors, served_recipe("127.0.0.1:1", **values), served_model[0], version)

    return write


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_hugging_face_reads_a_version(write, qwen, tmp_path):
    folder = write(0, ((name, -tensor) for name, tensor in load_file(qwen() / "model.safetensors").items()))
    assert folder.parent == tmp_path / "run/weights"
    wanted = {name: -tensor for name, tensor in oracle.load_model(qwen()).state_dict().items()}
    torch.testing.assert_close(oracle.load_model(folder).state_dict(), wanted, atol=0, rtol=0)
    assert load_file(write(1, dtype="bfloat16") / "model.safetensors")["number"].dtype == torch.bfloat16


def test_the_last_written_stay_also_across_a_resume_and_others_folders_are_left(write, tmp_path):
    foreign = ["000000_version_7", "mine", "mine.partial"]
    for name in (*foreign, "000009_version_9.partial"):
        (tmp_path / "shared" / name).mkdir(parents=True)
    for version in (0, 1, 2, 3, 0):
        write(version, weights_dir=tmp_path / "shared", keep_last_weights=3)
    assert names(tmp_path / "shared") == sorted([*foreign, "000003_version_2", "000004_version_3", "000005_version_0"])


def test_a_failed_write_leaves_the_versions_as_they_were(write):
    def until_the_disk_is_full():
        yield "number", torch.ones(1)
        raise OSError("No space left on device")

    kept = write(0, keep_last_weights=1)
    with pytest.raises(RunError, match=r"No space left.*weights_dir"):
        write(1, until_the_disk_is_full(), keep_last_weights=1)
    assert names(kept.parent) == [kept.name]

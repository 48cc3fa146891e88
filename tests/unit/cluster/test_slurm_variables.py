import socket

import pytest

from mm_rl.cluster.nodes import Launch, head_is_up
from mm_rl.errors import InputError

STEP = {"SLURM_STEP_NUM_NODES": "3", "SLURM_STEP_NUM_TASKS": "3", "SLURM_NODEID": "2", "SLURM_STEP_NODELIST": "n[1-3]"}
ALONE = Launch(1, 0, "127.0.0.1", 6766)


@pytest.fixture(autouse=True)
def names_are_addresses(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", str)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[008-010]", "gpu008"), ("a,b,c", "a"), ("gpu[07,09],cpu3", "gpu07"), ("r[2-3]-n[01,04]-ib", "r2-n01-ib")],
)
def test_a_step_gives_the_count_the_rank_and_the_first_host(hosts, first):
    assert Launch.from_environment(STEP | {"SLURM_STEP_NODELIST": hosts}) == Launch(3, 2, first, 6766)


def test_a_variable_that_is_set_wins():
    given = {"NNODES": "3", "MASTER_ADDR": "fast", "MASTER_PORT": "7", "NODE_RANK": ""}
    assert Launch.from_environment(STEP | given) == Launch(3, 2, "fast", 7)


def test_a_command_that_is_no_part_of_a_step_of_nodes_runs_alone():
    assert Launch.from_environment({"SLURM_JOB_NUM_NODES": "3", "SLURM_NNODES": "3", "SLURM_NODEID": "0"}) == ALONE
    assert Launch.from_environment(STEP | {"NNODES": "1"}) == ALONE
    assert Launch.from_environment(STEP | {"RAY_ADDRESS": "127.0.0.1:1"}) == ALONE


def test_a_task_for_each_device_is_refused():
    with pytest.raises(InputError, match=r"24 tasks on 3 nodes.*--ntasks-per-node=1"):
        Launch.from_environment(STEP | {"SLURM_STEP_NUM_TASKS": "24"})


def test_a_node_keeps_waiting_while_the_name_of_node_0_does_not_resolve(monkeypatch):
    def no_such_name(_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    with socket.create_server(("127.0.0.1", 0)) as head:
        node = STEP | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(head.getsockname()[1])}
        assert head_is_up(node)
        monkeypatch.setattr(socket, "gethostbyname", no_such_name)
        assert not head_is_up(node)

import os
from unittest import mock

import pytest
from lightning_fabric import Fabric

from semidet import UserError
from semidet.engine.launch import _forward_signal, launch, resolve_world_size
from semidet.utils.cluster import Cluster, find_cluster, is_main_process
from semidet.utils.device import select_device

SLURM = {
    "SLURM_PROCID": 5,
    "SLURM_NTASKS": 8,
    "SLURM_NNODES": 2,
    "SLURM_JOB_NAME": "a",
    "ENVIRONMENT": "BATCH",
}
SRUN = SLURM | {"SLURM_STEP_ID": 0}
CPU = select_device("cpu")


@pytest.fixture
def set_environment(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


def test_srun_task_is_detected_as_cluster_member(set_environment):
    set_environment(SRUN)
    assert find_cluster() == Cluster(rank=5, world_size=8, num_nodes=2)
    assert not is_main_process()
    assert [resolve_world_size(requested, CPU) for requested in (None, 4, 8)] == [8, 8, 8]
    with pytest.raises(UserError, match=r"8 processes on 2 node.*devices=3"):
        resolve_world_size(3, CPU)


@pytest.mark.parametrize("variables", [SLURM, SRUN | {"SLURM_JOB_NAME": "bash"}], ids=["script", "shell"])
def test_single_process_in_larger_allocation_has_world_size_1(set_environment, variables):
    set_environment(variables)
    assert is_main_process()
    assert launch(lambda ranks: ranks.world_size, CPU, resolve_world_size(None, CPU)) == 1


def test_excessive_device_count_is_rejected():
    with pytest.raises(UserError, match="devices=5000 is too many"):
        resolve_world_size(5000, CPU)


@pytest.mark.parametrize("allocation", [{}, {"SLURM_NTASKS_PER_NODE": 4}])
def test_srun_with_only_a_task_count_launches(allocation):
    variables = {
        "SLURM_PROCID": 0,
        "SLURM_LOCALID": 0,
        "SLURM_NODEID": 0,
        "SLURM_NTASKS": 2,
        "SLURM_NNODES": 1,
    }
    # Fabric validates the variables before `launch`, which would wait for the other task.
    with mock.patch.dict(os.environ), mock.patch.object(Fabric, "launch"):
        os.environ.update({name: str(value) for name, value in (SRUN | variables | allocation).items()})
        environment = launch(lambda ranks: ranks.fabric.strategy.cluster_environment, CPU, 2)
        environment.validate_settings(num_devices=2, num_nodes=1)
        assert environment.world_size() == 2


def test_uneven_task_counts_are_rejected(set_environment):
    set_environment(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "5,3"})
    with pytest.raises(UserError, match="as many on every node"):
        resolve_world_size(None, CPU)


@pytest.mark.parametrize(("platform", "expected_calls"), [("linux", [(123, 2)]), ("win32", [])])
def test_signals_are_forwarded_except_on_windows(platform, expected_calls):
    with (
        mock.patch("multiprocessing.active_children", return_value=[mock.Mock(pid=123)]),
        mock.patch("os.kill") as kill,
        mock.patch("sys.platform", platform),
    ):
        _forward_signal(set(), 2)
    assert [call.args for call in kill.call_args_list] == expected_calls

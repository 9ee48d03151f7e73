import re

import pytest

from gradlens_otel.distributed.identity import identify

TORCHRUN = {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "TORCHELASTIC_RESTART_COUNT": "2"}
SRUN = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4"}
SBATCH = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "6", "OMPI_COMM_WORLD_LOCAL_RANK": "2", "OMPI_COMM_WORLD_SIZE": "8"}
MPICH = {"PMI_RANK": "6", "MPI_LOCALRANKID": "2", "PMI_SIZE": "8"}
POD = {"KUBERNETES_SERVICE_HOST": "api"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "job"}, ("job", 5, 1, 8, 2)),
        (SRUN | {"SLURM_RESTART_COUNT": "1"}, ("slurm-77", 3, 1, 4, 1)),
        (SRUN | TORCHRUN | {"TORCHELASTIC_RUN_ID": "job"}, ("slurm-77", 5, 1, 8, 2)),
        ({"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, ("slurm-77", 0, 0, 1, 0)),
        (POD | TORCHRUN | {"MASTER_ADDR": "llama-ft-master-0"}, ("llama-ft", 5, 1, 8, 2)),
        (POD | TORCHRUN | {"PET_MASTER_ADDR": "llama-ft-node-0-0.llama-ft"}, ("llama-ft", 5, 1, 8, 2)),
    ],
    ids=["torchrun", "srun", "torchrun under srun", "sbatch alone", "PyTorchJob", "TrainJob"],
)
def test_launchers(environ, expected):
    one = identify(None, environ)
    assert (one.run, one.rank, one.local_rank, one.world_size, one.attempt) == expected


def test_a_given_name_wins():
    assert identify("mine", SRUN).run == "mine"


def test_torchruns_none_is_no_name(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/jobs/train.py"])
    assert re.fullmatch(r"train-\d{8}-\d{6}-[0-9a-f]{4}", identify(None, {"TORCHELASTIC_RUN_ID": "none"}).run)


@pytest.mark.parametrize("mpirun", [OPEN_MPI, MPICH], ids=["Open MPI", "MPICH"])
@pytest.mark.parametrize("slurm", [SBATCH, SRUN], ids=["the script's node", "a node reached by srun"])
def test_mpiruns_ranks_are_not_those_that_they_inherit_from_slurm(slurm, mpirun):
    one = identify(None, slurm | mpirun)
    assert (one.rank, one.local_rank, one.world_size) == (6, 2, 8)


@pytest.mark.parametrize("variable", ["SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "script"])
def test_huge_names_are_shortened_and_stay_apart(monkeypatch, variable):
    found = set()
    for name in ("x" * 50_000 + "1", "x" * 50_000 + "2"):
        monkeypatch.setattr("sys.argv", [name])
        one = identify(None, {variable: name, "NODE_NAME": name, "RANK": "9" * 5000})
        assert (len(one.run) < 200, len(one.host) < 200, one.rank) == (True, True, 0)
        found |= {("run", one.run), ("host", one.host)}
    assert len(found) == 4


def test_a_long_name_within_the_limit_is_kept():
    assert identify(None, {"TORCHELASTIC_RUN_ID": "x" * 1024}).run == "x" * 1024

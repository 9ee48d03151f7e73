#!/bin/bash
# sbatch deploy/slurm/train.sbatch train.py [ARGUMENTS]
# With RESUME_WITH='--resume {checkpoint}', a requeued job goes on from its last healthy checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# The one task holds all of a node's ranks and their DataLoader workers, and would otherwise get one CPU.
#SBATCH --cpus-per-task=32
#SBATCH --requeue
# Time to save and to be scraped before the time limit, after which Slurm leaves only 30 seconds.
#SBATCH --signal=TERM@120
set -euo pipefail

export GRADLENS_HOST=0.0.0.0
export GRADLENS_PORT=0 # any free port, since jobs may share a node and each rank announces its own
export GRADLENS_FILE_SD="${GRADLENS_FILE_SD:-/shared/gradlens-targets}" # the folder in prometheus.yml
export GRADLENS_RUN="${GRADLENS_RUN:-$SLURM_JOB_NAME-$SLURM_JOB_ID}" # the same after a requeue
export GRADLENS_DIRECTORY="${GRADLENS_DIRECTORY:-$PWD/gradlens-runs}" # the store, which all nodes must share
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-115}" # or torchrun kills its ranks after 30 s

# A node that cannot see the store would start from scratch while the others resume.
if [[ -n "${RESUME_WITH:-}" && "$SLURM_JOB_NUM_NODES" -gt 1 ]]; then
  mkdir -p "$GRADLENS_DIRECTORY"
  mark=$(mktemp "$GRADLENS_DIRECTORY/.shared-XXXXXXXX")
  srun test -e "$mark" && unseen=0 || unseen=1
  rm "$mark"
  if ((unseen)); then
    echo "Not every node sees $GRADLENS_DIRECTORY. Set GRADLENS_DIRECTORY to a folder that they share." >&2
    exit 1
  fi
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# The srun of Slurm 22.05 and 23.02 does not inherit --cpus-per-task.
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  gradlens-otel run ${RESUME_WITH:+--resume-with "$RESUME_WITH"} -- \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" "$@"

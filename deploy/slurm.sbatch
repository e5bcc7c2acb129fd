#!/bin/bash
# sbatch --nodes 4 --gpus-per-node 8 deploy/slurm.sbatch CONFIG [KEY=VALUE]...
# Submit it from an activated environment. Submitting the same line again resumes the run.
#SBATCH --job-name=maskwork
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# Five minutes before the time limit, ask the run to save and stop.
#SBATCH --signal=USR1@300
set -euo pipefail

# One supervisor per node starts that node's ranks, and restarts them with the others after a fault.
exec srun --kill-on-bad-exit=1 --cpu-bind=none maskwork train "$@" \
    --ranks "${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" --max-restarts "${MAX_RESTARTS:-3}"

#!/bin/bash
# One job that is its own cluster, and that requeues itself until the training is finished.
# From a folder that all nodes share, with Oarlock on the PATH:
#
#   sbatch oarlock.sbatch job.toml
#   sbatch --gres=gpu:4 oarlock.sbatch job.toml --gpus 8
#
#SBATCH --job-name=oarlock
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --output=oarlock-%j.log
#SBATCH --open-mode=append

# The embedded Prefect server's database must not be on a network file system.
if [ -z "${PREFECT_API_URL:-}" ]; then
    export PREFECT_HOME="${TMPDIR:-/tmp}/prefect-$USER-$SLURM_JOB_ID"
fi

# SLURM sends USR1 before the time limit. Oarlock then saves and exits with 75.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" oarlock run "$@"
status=$?
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

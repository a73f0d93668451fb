#!/bin/bash
# Trains the parser under SLURM, and goes on after any preemption. Submit it from the project's folder:
#   sbatch examples/parsing/train.sbatch --train train.conllu --dev dev.conllu --out runs/parser
# Its arguments go to train.py. For GPUs, put --gpus-per-node=2 before the script's name.
#SBATCH --job-name=parser
#SBATCH --nodes=1-2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}

# SLURM requeues a preempted job, but not one whose time is up.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
# If this shell ended before the ranks, they would be killed while they save.
trap : TERM

# In the background, since a shell runs no trap while it waits for a command in the foreground.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit python examples/parsing/train.py "$@" &
while kill -0 $! 2> /dev/null; do
  wait $!
done
wait $!

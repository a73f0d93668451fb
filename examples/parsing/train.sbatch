#!/bin/bash
# Trains the parser under SLURM, and goes on after any preemption. Submit it from the project's folder:
#   sbatch examples/parsing/train.sbatch --train train.conllu --dev dev.conllu --out runs/parser
# Its arguments go to train.py. For GPUs, put --gpus-per-node=2 before the script's name.
#SBATCH --job-name=parser
#SBATCH --nodes=1-2
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# The job has one task on each node, whose CPUs the ranks share. If it asked for --ntasks-per-node, it would keep its
# number of tasks when it is requeued, and so wait for as many nodes as before.
ranks_per_node=${RANKS_PER_NODE:-2}
cpus_per_rank=$((SLURM_CPUS_PER_TASK / ranks_per_node))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus_per_rank}

# SLURM requeues a preempted job, but not one whose time is up.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
# If this shell ended before the ranks, they would be killed while they save.
trap : TERM

# In the background, since a shell runs no trap while it waits for a command in the foreground.
srun --ntasks=$((ranks_per_node * SLURM_JOB_NUM_NODES)) --ntasks-per-node=$ranks_per_node \
  --cpus-per-task=$cpus_per_rank --kill-on-bad-exit python examples/parsing/train.py "$@" &
while kill -0 $! 2> /dev/null; do
  wait $!
done
wait $!

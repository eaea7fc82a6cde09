#!/bin/sh
# Five containers share the two GPUs that Slurm gives this job. Each prints the GPUs that it had.
#
#   sbatch examples/slurm/folds.sbatch docker://ubuntu:24.04
#
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
#SBATCH --time=10
set -eu
image=${1:?name an image}

task() {
    gpuwrap -n "$1" apptainer --silent exec --nv "$image" \
        sh -c 'sleep 1; echo "$0: GPUs [$GPUWRAP_GRANTED]"' "$2"
}

task 0 "prepare a"
started=
for fold in 1 2 3; do
    task 1 "train $fold" &
    started="$started $!"
done
for pid in $started; do wait "$pid"; done
task 2 "align a"

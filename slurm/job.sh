# shellcheck shell=bash
# Shared by the .sbatch scripts: locate Python, forward Slurm's USR1, and requeue the job.
script_directory=$(dirname "${BASH_SOURCE[0]}")

exit_with_error() { echo "error: $*" >&2; exit 1; }
[[ -n ${SLURM_JOB_ID:-} ]] || exit_with_error "submit this script with sbatch"
[[ -z ${SLURM_HET_SIZE:-} ]] || exit_with_error "heterogeneous jobs are not supported"

# Use the array task's id: requeuing the array's id would rerun every task.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# Forward a USR1 that reaches only this shell (scancel --batch) to the tasks.
received_usr1='' srun_pid=''
trap 'received_usr1=yes; [[ -z $srun_pid ]] || scancel --signal=USR1 "$job"' USR1

# A job that is submitted from within a job step, such as `srun --pty`, inherits that step's layout.
if [[ -n ${SLURM_STEP_ID:-} ]]; then
    unset "${!SLURM_PTY_@}" "${!SLURM_CPU_BIND@}" "${!SLURM_STEP@}" SLURM_DISTRIBUTION
fi

# shellcheck source=/dev/null
[[ ! -f $script_directory/site.sh ]] || source "$script_directory/site.sh" || exit_with_error "$script_directory/site.sh failed"
python=${DIGITS_PYTHON:-$script_directory/../.venv/bin/python}
[[ -n ${DIGITS_PYTHON:-} || -x $python ]] || python=python3

# Call this before a job step that specifies its own GPU layout.
unset_gpu_layout() {
    unset SLURM_{GPUS_PER_{TASK,NODE,SOCKET},TRES_{PER_TASK,BIND},GPU_BIND,NTASKS_PER_{NODE,GPU}}
}

# Run srun with these arguments and exit with its status. With DIGITS_PROCESSES set, rank 0 exits
# with 128 + the signal that stopped it: 138 for USR1 and 143 for TERM.
srun_and_exit() {
    local status=138 state
    if [[ -z $received_usr1 ]]; then
        # After sbatch --export=NONE, a job step would not inherit the exported variables.
        srun --export=ALL "$@" &
        srun_pid=$!
        # A trap interrupts `wait`, so repeat it until srun has exited.
        while wait "$srun_pid"; status=$?; kill -0 "$srun_pid" 2>/dev/null; do :; done
    fi

    # Slurm requeues a preempted job automatically, unless it exits within its grace time.
    state=$(scontrol show job "$job")
    if [[ $state == *JobState=RUNNING* ]] && [[ $status == 138 || ($status == 143 && $state == *PreemptTime=[0-9]*) ]]; then
        echo "requeuing job $job"
        scontrol requeue "$job" || exit_with_error "cannot requeue: submit it again, with the same run_dir or sweep"
        exit 0
    fi
    exit "$status"
}

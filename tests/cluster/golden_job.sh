#!/bin/bash
export SLURM_DRMAAPOOL_JOB=$SLURM_JOB_ID
drmaapool_folder=/home/user/.drmaapool/pool
drmaapool_job="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}${SLURM_DRMAAPOOL_ELSEWHERE:+@$SLURM_CLUSTER_NAME}"
# If the driver has gone, so has its folder, and another user may have taken the name.
[ -O "$drmaapool_folder" ] && [ ! -L "$drmaapool_folder" ] || exit 1
drmaapool_record="$drmaapool_folder/records/$drmaapool_job"
umask 027
echo "${SLURMD_NODENAME:-$HOSTNAME}" > "$drmaapool_record"
trap 'echo $? 2> /dev/null >> "$drmaapool_record"' EXIT
exec < /dev/null >> '/home/user/my work/drmaapool-logs'/"$drmaapool_job".log 2>&1 || exit

# Stays with the last child, to learn its exit status, and passes the batch system's signals on.
drmaapool_relay() {
    local child=$! name signalled status
    set +e
    for name in TERM INT HUP USR1 USR2; do
        trap "kill -$name $child 2> /dev/null; signalled=yes" $name
    done
    while signalled=; wait $child; status=$?; [ -n "$signalled" ] && kill -0 $child; do
        :
    done 2> /dev/null  # Of a child that was killed, bash would print the whole source.
    exit $status
}

(
trap : EXIT; trap - EXIT  # Until a subshell sets a trap, it lists its parent's.
. "$drmaapool_folder/driver-variables.sh" || exit
unset OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS BLIS_NUM_THREADS NUMEXPR_NUM_THREADS NUMBA_NUM_THREADS VECLIB_MAXIMUM_THREADS
builtin cd '/home/user/my work' || exit  # The user may have exported a function of that name.
drmaapool_failed() {
    echo "drmaapool: line $(($2 - drmaapool_line)) of the prologue failed with status $1"
    exit "$1"
}
trap 'status=$?; [ "${BASH_SOURCE[0]}" != "$0" ] || drmaapool_failed $status $LINENO' ERR
drmaapool_line=$LINENO
module load python
trap - ERR
. "$drmaapool_folder/env.sh" || exit
set -- '/opt/it'"'"'s here/python' start.py spec.json "$SECONDS"
[ -n "$(trap -p EXIT)" ] || exec "$@"
"$@" &  # The prologue's trap needs its shell.
drmaapool_relay
) &
drmaapool_relay

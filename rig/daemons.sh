# Starting, finding and stopping the daemons of the batch system in $DIR.

# wait_until WHAT COMMAND...
wait_until() {
    local deadline=$((SECONDS + 90))
    until "${@:2}" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || die "gave up waiting for $1."
        sleep 0.1
    done
}

# Sets PORT. Grid Engine takes PORT and the next, Slurm the seven after those, and the sshds two.
choose_ports() {
    if [[ -n ${RIG_PORT:-} ]]; then
        [[ $RIG_PORT =~ ^[1-9][0-9]{3,4}$ ]] && ((RIG_PORT >= 1024 && RIG_PORT <= 65525)) ||
            die "RIG_PORT must be a number from 1024 to 65525, not '$RIG_PORT'."
        PORT=$RIG_PORT
        ports_are_free $((PORT + FIRST_PORT)) $((PORT + LAST_PORT)) ||
            die "a port from $((PORT + FIRST_PORT)) to $((PORT + LAST_PORT)) is in use. Change RIG_PORT."
        return
    fi
    # Below 32768, where the kernel starts to lend ports to outgoing connections.
    for PORT in $(seq 20000 10 29990 | shuf); do
        if ports_are_free "$PORT" $((PORT + 10)); then return; fi
    done
    die "found no free ports. Set RIG_PORT."
}

ports_are_free() { [[ -z $(ss -Hltn "sport >= :$1 and sport <= :$2") ]]; }

require_loopback() {
    local open
    open=$(ss -Hltn "sport >= :$((PORT + FIRST_PORT)) and sport <= :$((PORT + LAST_PORT)) \
        and not src 127.0.0.1")
    [[ -z $open ]] || die "a daemon listens beyond loopback: $open"
}

build_loopback_shim() { gcc -shared -fPIC -o "$DIR/loopback.so" "$SOURCE/loopback.c" -ldl; }

# Writes NAME=VALUE pairs to the file that `rig/cluster env` prints, and applies them.
publish() {
    printf 'export %s\n' "$@" >"$DIR/env.sh"
    . "$DIR/env.sh"
}

# Jobs inherit from the daemons, so these get none of the caller's variables or open files.
start_daemon() {
    setsid -w env -i -C / PATH=/usr/bin:/bin RIG_DAEMON="$DIR" LD_PRELOAD="$DIR/loopback.so" \
        $(sed 's/^export //' "$DIR/env.sh") "$(command -v "$1")" "${@:2}" \
        </dev/null >>"$DIR/log/start.log" 2>&1 9<&-
}

# The daemons of this rig, and their descendants that kept the environment.
our_processes() { grep -lszxF "RIG_DAEMON=$DIR" /proc/[0-9]*/environ | cut -d/ -f3 || true; }

# A pid file can outlast its process, and the number may since have gone to another.
is_ours() { grep -qszxF "RIG_DAEMON=$DIR" "/proc/$1/environ"; }

is_running() { [[ -s $1 ]] && is_ours "$(<"$1")"; }

# stop_daemon PID_FILE: gently, so that it saves its state.
stop_daemon() {
    is_running "$1" || return 0
    local pid
    pid=$(<"$1")
    kill "$pid"
    wait_until "process $pid to stop" has_ended "$pid"
}

has_ended() { ! is_ours "$1"; }

kill_our_processes() { wait_until "the rig's processes to end" kill_remaining; }

kill_remaining() {
    local pids
    pids=$(our_processes)
    [[ -n $pids ]] || return 0
    kill -KILL $pids
    return 1
}

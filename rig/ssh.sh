# Two login nodes: an sshd and a user for each batch system. Only root can start them.

PACKAGES=(openssh-server openssh-client procps)
FIRST_PORT=9 LAST_PORT=10
SITES=(slurm sge)
RIG_PYTHON=${RIG_PYTHON:-$(dirname "$SOURCE")/.venv/bin/python}

obstacle() {
    if ((EUID != 0)); then
        echo "only root can add the sites' users."
    elif [[ ! -x $RIG_PYTHON ]]; then
        echo "there is no $RIG_PYTHON. Run \`make .venv/has-test\`, or set RIG_PYTHON."
    fi
}

configure() {
    publish RIG_SSH="$DIR"
    "$RIG_PYTHON" -I "$SOURCE/site_python.py" "$DIR/python"
    mkdir -p /run/sshd "$DIR/home"
    ssh-keygen -q -t ed25519 -N '' -C rig -f "$DIR/key"
    # Any user may log in. ssh refuses a readable key only to the file's owner.
    chmod 644 "$DIR/key"
    echo "This system is for tests only. Sessions may be recorded." >"$DIR/banner"
    local site port=$((PORT + FIRST_PORT))
    for site in "${SITES[@]}"; do
        add_user "$site" "rig-$site-$port"
        add_host "$site" "rig-$site-$port" $port
        port=$((port + 1))
    done
}

# add_user SITE USER
add_user() {
    local home=$DIR/home/$1
    # One that exists is left from a rig whose folder was removed by hand.
    if id "$2" >/dev/null 2>&1; then userdel "$2"; fi
    # sshd refuses a locked account. "*" is not locked, and matches no password.
    useradd --no-create-home --home-dir "$home" --user-group --shell /bin/bash --password '*' "$2"
    echo "$2" >"$DIR/$1.user"
    mkdir -m 700 "$home" "$home/.ssh"
    cp "$DIR/key.pub" "$home/.ssh/authorized_keys"
    # bash reads this file for a command that comes from sshd, too.
    cat >"$home/.bashrc" <<END
if [ -z "\${RIG_QUIET:-}" ]; then
    echo "Welcome to the $1 cluster."
    echo "warning: your quota is 97% full" >&2
    printf '\\033[1mMaintenance on Tuesday\\033[0m \\377 (no newline)'
fi
. $RIG_DIR/$1/env.sh
export DRMAAPOOL_HOST=127.0.0.1 LANG=C.UTF-8 PATH=$DIR/python/bin:/usr/bin:/bin
# Each test has a home of its own.
if [ -n "\${RIG_HOME:-}" ]; then
    export HOME=$home/\$RIG_HOME
    mkdir -p -m 700 "\$HOME" && cd
fi
# A login shell reads /etc/profile, which sets PATH anew, and then this.
[ -e ~/.profile ] || echo "echo 'You have new mail.'; export PATH=\$PATH" >~/.profile
END
    chown -R "$2:" "$home"
}

# add_host SITE USER PORT
add_host() {
    ssh-keygen -q -t ed25519 -N '' -C rig -f "$DIR/$1.host_key"
    echo "rig-$1 $(<"$DIR/$1.host_key.pub")" >>"$DIR/known_hosts"
    cat >"$DIR/$1.sshd_config" <<END
ListenAddress 127.0.0.1:$3
HostKey $DIR/$1.host_key
PidFile $DIR/$1.pid
Banner $DIR/banner
AllowUsers $2
AuthenticationMethods publickey
DisableForwarding yes
AcceptEnv RIG_HOME RIG_QUIET
MaxStartups 200
MaxSessions 200
END
    cat >>"$DIR/ssh_config" <<END
Host rig-$1
    HostName 127.0.0.1
    Port $3
    User $2
    IdentityFile $DIR/key
    IdentitiesOnly yes
    IdentityAgent none
    HostKeyAlias rig-$1
    UserKnownHostsFile $DIR/known_hosts
    GlobalKnownHostsFile /dev/null
    StrictHostKeyChecking yes
    UpdateHostKeys no
    # The default takes a tenth of a second more for each login.
    KexAlgorithms curve25519-sha256
END
}

start_controller() {
    local site
    for site in "${SITES[@]}"; do
        start_daemon sshd -f "$DIR/$site.sshd_config" -E "$DIR/log/$site.log"
        wait_until "the sshd of $site to listen" test -s "$DIR/$site.pid"
    done
}

start_nodes() { :; }

cancel_jobs() { :; }

# sshd writes its title over its environment, so `our_processes` does not find it.
clean_up() {
    local site user
    for site in "${SITES[@]}"; do
        if [[ -s $DIR/$site.pid ]] &&
            grep -qsF "$DIR/$site.sshd_config" "/proc/$(<"$DIR/$site.pid")/cmdline"; then
            kill "$(<"$DIR/$site.pid")"
        fi
        [[ -s $DIR/$site.user ]] || continue
        user=$(<"$DIR/$site.user")
        if id "$user" >/dev/null 2>&1; then
            wait_until "the processes of $user to end" remove_user "$user"
        fi
    done
}

remove_user() {
    ps -o pid= -U "$1" | xargs -r kill -KILL
    userdel "$1"
}

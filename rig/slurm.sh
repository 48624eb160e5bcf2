# Slurm: a controller, three nodes and a munge daemon of their own.

PACKAGES=(slurmctld slurmd slurm-client munge slurmdbd mariadb-{server,client}-core)
CONTROLLER=$DIR/slurmctld.pid
FIRST_PORT=2 LAST_PORT=8

. "$SOURCE/slurm-strict.sh"

configure() {
    # The nodes make sockets in here, and a socket's path ends at 107 bytes.
    ((${#DIR} <= 80)) || die "RIG_DIR is too long for Slurm's sockets. Use at most 74 characters."
    # Slurm resolves with AI_ADDRCONFIG, which finds nothing on a machine that has only 127.0.0.1.
    [[ -n $(ip -o -4 address | grep -v ' 127.0.0.1/') ]] ||
        die "Slurm needs a second IPv4 address to exist. Run: sudo ip address add 127.0.0.2 dev lo"
    publish SLURM_CONF="$DIR/slurm.conf"
    mkdir "$DIR"/{state,n1,n2,n3}
    local host node="CPUs=$RIG_CPUS RealMemory=256000 TmpDisk=100000 Features=fast"
    host=$(hostname -s)
    node+=" NodeHostname=$host NodeAddr=127.0.0.1"

    cat >"$SLURM_CONF" <<END
ClusterName=rig
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$((PORT + 2))
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$DIR/munge.socket
MailProg=/bin/true

StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/%n
SlurmctldPidFile=$CONTROLLER
SlurmdPidFile=$DIR/%n.pid
SlurmctldLogFile=$DIR/log/slurmctld.log
SlurmdLogFile=$DIR/log/%n.log

# No cgroups, which need root and a systemd: memory is booked but not enforced.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
GresTypes=gpu

SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
KillWait=5
ReturnToService=2

# The nodes claim more than the machine has.
SlurmdParameters=config_overrides
NodeName=n1 Port=$((PORT + 3)) $node Gres=gpu:2
NodeName=n2 Port=$((PORT + 4)) $node Gres=gpu:2
NodeName=n3 Port=$((PORT + 5)) $node
PartitionName=main Nodes=n1 Default=YES
PartitionName=multi Nodes=n[1-3] MaxTime=1-0
PartitionName=short Nodes=n1 DefaultTime=1 MaxTime=1

$(tr ' ' '\n' <<<"${RIG_SLURM_SETTINGS:-}")
END

    # Slurm sets CUDA_VISIBLE_DEVICES only for GPUs that have a device file.
    ln -s /dev/null "$DIR/gpu0"
    ln -s /dev/zero "$DIR/gpu1"
    echo "NodeName=n[1-2] Name=gpu File=$DIR/gpu[0-1]" >"$DIR/gres.conf"

    mungekey --create --keyfile "$DIR/munge.key"
    # Without --force, munged refuses a folder that other users cannot enter.
    start_daemon munged --force --socket "$DIR/munge.socket" --key-file "$DIR/munge.key" \
        --pid-file "$DIR/munged.pid" --seed-file "$DIR/munged.seed" --log-file "$DIR/log/munged.log"
    if [[ ${RIG_SLURM_STRICT:-} ]]; then configure_strict; fi
}

start_controller() {
    start_daemon slurmctld
    wait_until "slurmctld to listen" controller_listens
    wait_until "slurmctld to answer" squeue
}

# A client that finds the port closed sleeps a whole second before it tries again.
controller_listens() {
    local port
    port=$(sed -n 's/^SlurmctldPort=//p' "$SLURM_CONF")
    ! ports_are_free "$port" "$port"
}

start_nodes() {
    local node
    for node in n1 n2 n3; do start_daemon slurmd -N $node; done
    wait_until "the nodes to register" nodes_are_idle
    if [[ ${RIG_SLURM_STRICT:-} ]]; then start_second_cluster; fi
}

nodes_are_idle() { [[ $(sinfo -h -p multi -o '%D %t') == "3 idle" ]]; }

# Jobs outlive slurmd, and have their submitter's environment: only the controller knows them.
cancel_jobs() {
    is_running "$CONTROLLER" || start_controller
    local conf
    for conf in "$DIR"/{,other/}slurm.conf; do
        [[ -f $conf ]] || continue
        SLURM_CONF=$conf
        squeue -h -a -o %F | sort -u | xargs -r scancel
        wait_until "the jobs to end" no_jobs
    done
}

no_jobs() { [[ -z $(squeue -h -a) ]]; }

# What RIG_SLURM_STRICT adds to Slurm: accounting, a production site's rules, a second cluster.

configure_strict() {
    start_accounting
    cat >>"$SLURM_CONF" <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=$((PORT + 6))
AccountingStoragePass=$DIR/munge.socket
AccountingStorageEnforce=associations,limits,qos
END
    # The second cluster has the accounts, and none of the rules below.
    mkdir -p "$DIR"/other/{state,m1}
    sed -e "/munge.socket/!s|$DIR|$DIR/other|" -e "s|other/log/|log/other-|" \
        -e 's/^ClusterName=.*/ClusterName=other/; /^NodeName=n[12]/d; /^PartitionName/d' \
        -e "s/^SlurmctldPort=.*/SlurmctldPort=$((PORT + 7))/" \
        -e "s/^NodeName=n3 Port=[0-9]*/NodeName=m1 Port=$((PORT + 8))/" \
        -e '$a PartitionName=main Nodes=m1 Default=YES' "$SLURM_CONF" >"$DIR/other/slurm.conf"

    cat >>"$SLURM_CONF" <<END
JobSubmitPlugins=lua
PartitionName=whole Nodes=n[2-3] OverSubscribe=EXCLUSIVE AllowQos=standard
END
    cat >"$DIR/job_submit.lua" <<'END'
function slurm_job_submit(job)
    if job.partition == "whole" and (job.min_mem_per_node or job.min_mem_per_cpu) then
        slurm.log_user("--mem is not allowed in the partition whole")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end

function slurm_job_modify() return slurm.SUCCESS end
END

    local user
    user=$(id -un)
    account add cluster rig
    account add cluster other
    account add qos standard
    account add account unfunded,project
    account add user "$user" account=unfunded MaxSubmitJobs=0
    account add user "$user" account=project MaxSubmitJobs=3 qos=normal,standard
}

account() { sacctmgr --immediate "$@" >>"$DIR/log/start.log" 2>&1; }

start_accounting() {
    # The database has no port, and only the rig's owner can reach its socket.
    mkdir -m 700 "$DIR/db"
    local settings=(
        --no-defaults --datadir="$DIR/db" --user="$(id -un)" --innodb-log-file-size=8M
        --innodb-flush-log-at-trx-commit=0 --innodb-use-native-aio=0 --debug-no-sync
    )
    mariadb-install-db "${settings[@]}" --force --skip-test-db >>"$DIR/log/start.log" 2>&1
    start_daemon setsid -f "$(command -v mariadbd)" "${settings[@]}" --socket="$DIR/db/socket" \
        --skip-networking --skip-grant-tables
    wait_until "the database to listen" test -S "$DIR/db/socket"
    install -m 600 /dev/stdin "$DIR/slurmdbd.conf" <<END
DbdHost=localhost
DbdPort=$((PORT + 6))
SlurmUser=$(id -un)
AuthInfo=socket=$DIR/munge.socket
PidFile=$DIR/slurmdbd.pid
LogFile=$DIR/log/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=localhost
END
    # env would use up the preloaded shim, so it is named again.
    start_daemon env MYSQL_UNIX_PORT="$DIR/db/socket" LD_PRELOAD="$DIR/loopback.so" \
        "$(command -v slurmdbd)"
    wait_until "slurmdbd to listen" accounting_listens
}

accounting_listens() { ! ports_are_free $((PORT + 6)) $((PORT + 6)); }

start_second_cluster() {
    start_daemon slurmctld -f "$DIR/other/slurm.conf"
    start_daemon slurmd -f "$DIR/other/slurm.conf" -N m1
    wait_until "the second cluster's node to register" second_cluster_is_idle
}

second_cluster_is_idle() { [[ $(sinfo -h -M other -o %t) == *idle ]]; }

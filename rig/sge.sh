# Grid Engine: a qmaster and one execution host. Whoever starts it is its manager.

PACKAGES=(gridengine-master gridengine-exec gridengine-client gridengine-drmaa1.0)
CONTROLLER=$DIR/spool/qmaster/qmaster.pid
FIRST_PORT=0 LAST_PORT=1
PROGRAMS=/usr/lib/gridengine
DEFAULTS=/usr/share/gridengine

# Copies Grid Engine's "name value" lines from stdin, with each NAME=VALUE given replacing one.
with() {
    local text setting
    text=$(cat)
    for setting; do
        grep -q "^${setting%%=*}[[:space:]]" <<<"$text" ||
            die "Grid Engine has no setting '${setting%%=*}'."
        text=$(sed "s|^${setting%%=*}[[:space:]].*|${setting/=/ }|" <<<"$text")
    done
    echo "$text"
}

# qconf reads a definition only from a regular file.
define() {
    cat >"$DIR/definition"
    qconf "$1" "$DIR/definition" >>"$DIR/log/start.log" 2>&1
}

configure() {
    publish SGE_ROOT="$DIR" SGE_CELL=default SGE_QMASTER_PORT="$PORT" SGE_EXECD_PORT=$((PORT + 1))
    local common=$DIR/default/common
    mkdir -p "$common" "$DIR"/spool/{db,execd,qmaster/job_scripts}
    mkdir -m 1777 "$DIR/tmp"
    ln -s /var/lib/gridengine/{bin,lib,util,utilbin} "$DIR"

    # Clients dial the host by its first name, which must therefore mean 127.0.0.1.
    if [[ $(getent ahostsv4 "$(hostname)") == "127.0.0.1 "* ]]; then
        HOST=$(hostname)
        echo "$HOST localhost" >"$common/host_aliases"
    else
        HOST=localhost
        echo "$HOST $(hostname)" >"$common/host_aliases"
    fi
    echo "$HOST" >"$common/act_qmaster"

    with admin_user="$(id -un)" ignore_fqdn=true binary_path="$DIR/bin" \
        spooling_params="$DIR/spool/db" qmaster_spool_dir="$DIR/spool/qmaster" \
        <$DEFAULTS/default-bootstrap >"$common/bootstrap"

    # A job's processes are known by a group from gid_range, so no two rigs may share one.
    sed 's/flush_time=00:00:15/flush_time=00:00:01/' $DEFAULTS/default-configuration |
        with execd_spool_dir="$DIR/spool/execd" gid_range="${PORT}000-${PORT}999" \
            mailer=/bin/true administrator_mail=none load_report_time=00:00:05 \
            min_uid=1 min_gid=1 ${RIG_SGE_SETTINGS:-} >"$DIR/global"

    spool spoolinit berkeleydb libspoolb "$DIR/spool/db" init
    spool spooldefaults configuration "$DIR/global"
    spool spooldefaults complexes $DEFAULTS/util/resources/centry
    spool spooldefaults usersets $DEFAULTS/util/resources/usersets
    spool spooldefaults managers "$(id -un)"
}

spool() { LD_LIBRARY_PATH=$PROGRAMS "$PROGRAMS/$1" "${@:2}" >>"$DIR/log/start.log" 2>&1; }

start_controller() {
    start_daemon $PROGRAMS/sge_qmaster
    wait_until "sge_qmaster to answer" qconf -sh
}

start_nodes() {
    qconf -as "$HOST" >>"$DIR/log/start.log" 2>&1
    qconf -ssconf |
        with schedule_interval=0:0:1 flush_submit_sec=1 flush_finish_sec=1 \
            schedd_job_info=true job_load_adjustments=NONE queue_sort_method=seqno |
        define -Msconf
    { qconf -sc && printf '%s YES YES 0 0\n' "gpu gpu INT <=" "exclusive excl BOOL EXCL"; } |
        define -Mc
    define -Ae <<END
hostname $HOST
complex_values slots=$RIG_CPUS,gpu=2,exclusive=true
$(printf '%s NONE\n' {load,usage}_scaling {,x}user_lists {,x}projects report_variables)
END

    add_parallel_environment smp '$pe_slots' TRUE
    add_parallel_environment mpi '$fill_up' FALSE
    add_queue all.q seq_no=0 pe_list="smp mpi"
    # all.q comes first and can fill the host, so short.q gets only the jobs that name it.
    add_queue short.q seq_no=10 pe_list=smp h_rt=00:01:00

    start_daemon $PROGRAMS/sge_execd
    wait_until "sge_execd to report" host_has_reported
}

add_parallel_environment() {
    define -Ap <<END
pe_name $1
allocation_rule $2
job_is_first_task $3
slots 9999
control_slaves TRUE
urgency_slots min
accounting_summary FALSE
$(printf '%s NONE\n' {,x}user_lists {start,stop}_proc_args qsort_args)
END
}

add_queue() {
    qconf -sq |
        with qname="$1" hostlist="$HOST" slots="$RIG_CPUS" tmpdir="$DIR/tmp" \
            load_thresholds=NONE notify=00:00:05 "${@:2}" |
        define -Aq
}

host_has_reported() { qselect && ! qselect -qs u; }

# Jobs inherit execd's environment, so they are killed with it. qdel would have to wait half a
# minute for execd to find a qmaster that was restarted.
cancel_jobs() { :; }

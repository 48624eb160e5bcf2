# Installing Debian's packages without starting the system-wide services that come with them.

COMMON_PACKAGES=(gcc libc6-dev iproute2)

missing_packages() {
    local package
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            echo "$package"
    done
}

# Until this script ends. A policy that is there already may allow services, so it is set aside.
forbid_services() {
    POLICY=/usr/sbin/policy-rc.d
    if [[ -e $POLICY ]]; then
        mv $POLICY $POLICY.before-rig
        trap 'mv $POLICY.before-rig $POLICY' EXIT
    else
        trap 'rm -f $POLICY' EXIT
    fi
    printf '#!/bin/sh\nexit 101\n' >$POLICY
    chmod +x $POLICY
}

install_packages() {
    local wanted=("${COMMON_PACKAGES[@]}" "$@") missing system package
    for system in sge slurm ssh; do
        load "$system"
        wanted+=("${PACKAGES[@]}")
    done
    missing=$(missing_packages "${wanted[@]}")
    [[ -n $missing ]] || return 0
    ((EUID == 0)) || die "installing needs root. Run: sudo $0 install"

    forbid_services
    local apt=(apt-get -qq -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3)
    "${apt[@]}" update
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends $missing

    for package in $missing; do
        case $package in
            gridengine-master | gridengine-exec | slurmctld | slurmd | slurmdbd | munge)
                update-rc.d "$package" disable || echo "rig: $package may start at boot" >&2
                ;;
            openssh-server)
                update-rc.d ssh disable || echo "rig: sshd may start at boot" >&2
                ;;
        esac
    done
}

# Installing Debian's packages without starting the system-wide services that come with them.

COMMON_PACKAGES=(gcc libc6-dev iproute2)

missing_packages() {
    local package
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            echo "$package"
    done
}

install_packages() {
    local wanted=("${COMMON_PACKAGES[@]}" "$@") missing system package
    for system in sge slurm; do
        load "$system"
        wanted+=("${PACKAGES[@]}")
    done
    missing=$(missing_packages "${wanted[@]}")
    [[ -n $missing ]] || return 0
    ((EUID == 0)) || die "installing needs root. Run: sudo $0 install"

    if [[ ! -e /usr/sbin/policy-rc.d ]]; then
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
    fi
    local apt=(apt-get -qq -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3)
    "${apt[@]}" update
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends $missing

    for package in $missing; do
        case $package in
            gridengine-master | gridengine-exec | slurmctld | slurmd | munge)
                update-rc.d "$package" disable || echo "rig: $package may start at boot" >&2
                ;;
        esac
    done
}

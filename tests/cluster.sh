#!/bin/bash
# A throw-away, real two-node Slurm cluster on one machine. Needs root, slurm-wlm, munge, iproute2.
#
#   cluster.sh up DIR            start it; then `. DIR/env` and use sbatch, squeue, ... as usual
#   cluster.sh down DIR          stop it and everything it started (DIR and its logs are kept)
#   cluster.sh exec DIR CMD...   run CMD inside it (pids in job logs and DIR/run are only valid there)
#   cluster.sh node DIR NAME     start the slurmd of node1 or node2 again after killing it
#
# Extra slurm.conf lines for `up` go in $SLURM_EXTRA_CONF. For another version of Slurm than the
# installed one, $SLURM_UNPACKED names a folder that .ci/unpack-slurm has filled.
#
# It lives in private namespaces: network (loopback only, so no port clashes and nothing is exposed),
# mount (own /etc/hosts), UTS (a hostname per node) and PID (killing one recorded pid ends it all).
# shellcheck disable=SC2015,SC2016
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
self=$(realpath "$0")
die() { echo "cluster.sh: $*" >&2; exit 1; }
(($# >= 2)) || die "usage: up|down|exec|node DIR [...]"
action=$1 dir=$(realpath -m "$2")
shift 2
export SLURM_CONF=$dir/slurm.conf

# Print the pid of the cluster's init, provided that pid is still ours and not a reused one.
init_pid() {
    local pid
    pid=$(cat "$dir/init.pid" 2>/dev/null) &&
        [[ $(tr '\0' ' ' 2>/dev/null <"/proc/$pid/cmdline") == *" _init $dir " ]] && echo "$pid"
}

start_node() {
    unshare --uts sh -c 'hostname "$1" && exec slurmd -N "$1"' sh "$1"
}

write_config() {
    cat >"$dir/hosts" <<END
127.0.0.1 localhost
127.0.0.10 ctl
127.0.0.11 node1
127.0.0.12 node2
END
    cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=ctl(127.0.0.10)
SlurmUser=root
AuthType=auth/munge
# A requeued job is held for cred_expire + 1 seconds (default 120 + 1).
AuthInfo=socket=$dir/run/munge.sock,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
SlurmctldPidFile=$dir/run/slurmctld.pid
SlurmdPidFile=$dir/run/%n.pid
SlurmctldLogFile=$dir/log/slurmctld.log
SlurmdLogFile=$dir/log/%n.log
JobCompType=jobcomp/filetxt
JobCompLoc=$dir/log/jobcomp.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
# Believe the node sizes below rather than the real hardware.
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
KillWait=10
SlurmdTimeout=20
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT Sockets=1 CoresPerSocket=8 ThreadsPerCore=1 RealMemory=65536 Gres=gpu:2
NodeName=node1 NodeAddr=127.0.0.11 Port=6821
NodeName=node2 NodeAddr=127.0.0.12 Port=6822
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
${SLURM_EXTRA_CONF:-}
END
    # Slurm wants a device file per GPU: these are private twins of /dev/null.
    for i in 0 1; do [[ -e $dir/gpu$i ]] || mknod "$dir/gpu$i" c 1 3; done
    echo "Name=gpu File=$dir/gpu[0-1]" >"$dir/gres.conf"
    for tool in sbatch srun salloc squeue scancel scontrol sinfo; do
        printf '#!/bin/bash\nexec %q exec %q /usr/bin/%s "$@"\n' "$self" "$dir" "$tool" >"$dir/bin/$tool"
        chmod +x "$dir/bin/$tool"
    done
    printf 'export SLURM_CONF=%q PATH=%q:$PATH\n' "$SLURM_CONF" "$dir/bin" >"$dir/env"
}

case $action in
up)
    init_pid >/dev/null && die "already up in $dir"
    [[ -z $(ls -A "$dir" 2>/dev/null) ]] || die "$dir is not empty"
    mkdir -p "$dir"/{bin,log,run,state,spool/node1,spool/node2}
    write_config
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
    setsid unshare --net --mount --uts --pid --fork "$self" _init "$dir" \
        </dev/null >"$dir/log/init.log" 2>&1 &
    for _ in {1..150}; do
        sleep 0.2
        [[ -e $dir/run/started ]] || { kill -0 $! 2>/dev/null && continue || break; }
        [[ $("$dir/bin/sinfo" -h -p main -t idle -o '%D %t' 2>/dev/null) == "2 idle" ]] && exit 0
    done
    "$self" down "$dir"
    tail -n 5 "$dir"/log/*.log >&2
    die "did not come up"
    ;;
_init)
    read -r pid _ </proc/self/stat # /proc is still the outer one, so this is our pid as seen outside
    echo "$pid" >"$dir/init.pid"
    mount -t proc proc /proc
    if [[ -n ${SLURM_UNPACKED:-} ]]; then
        mount -t overlay overlay -o "lowerdir=$SLURM_UNPACKED/usr:/usr" /usr
        for plugins in "$SLURM_UNPACKED"/usr/lib/*/slurm-wlm; do # Without the installed version's.
            mount --bind "$plugins" "${plugins#"$SLURM_UNPACKED"}"
        done
    fi
    mount --bind "$dir/hosts" /etc/hosts
    hostname ctl
    ip link set lo up
    # Slurm resolves with AI_ADDRCONFIG, which fails while 127.0.0.1 is the only address.
    ip address add 127.0.0.10/8 dev lo
    munged --force --key-file="$dir/munge.key" --socket="$dir/run/munge.sock" \
        --pid-file="$dir/run/munged.pid" --log-file="$dir/log/munged.log" --seed-file="$dir/run/munge.seed"
    slurmctld -c
    start_node node1
    start_node node2
    touch "$dir/run/started"
    while :; do sleep infinity & wait || true; done # as pid 1, reap orphans
    ;;
exec)
    pid=$(init_pid) || die "not up in $dir"
    PATH=${PATH//"$dir/bin:"/} # jobs inherit PATH and must get the real tools, not the wrappers
    exec nsenter --target "$pid" --net --mount --uts --pid --wdns="$PWD" -- "$@"
    ;;
node) exec "$self" exec "$dir" "$self" _node "$dir" "${1:?node name}" ;;
_node) start_node "$1" ;;
down)
    pid=$(init_pid) || exit 0
    kill -KILL "$pid" # the kernel then kills every process in its PID namespace
    for _ in {1..100}; do
        [[ $(ps -o stat= -p "$pid") == [^Z]* ]] || { rm -f "$dir/init.pid"; exit 0; }
        sleep 0.1
    done
    die "pid $pid is still there"
    ;;
*) die "unknown action $action" ;;
esac

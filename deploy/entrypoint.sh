#!/bin/sh
# Under cgroup v2, a cgroup that holds a process can give its children no limits. So process 1 steps into a leaf of the
# container's cgroup before it starts Berth. In a container that is not privileged it may not, and has no need to.
cgroup=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
if [ -e /sys/fs/cgroup/cgroup.controllers ] && [ -w "$cgroup" ]; then
    mkdir -p "$cgroup/berth-agent" && echo $$ >"$cgroup/berth-agent/cgroup.procs"
fi
# Tasks outlive their parents, so process 1 must reap.
exec tini -- berth "$@"

# Builds one sandbox, says "wired" and then "created", and waits for the order to start or restore it.
#
# Runs in the sandbox's folder and cgroup, in new network and mount namespaces, with the host's network
# namespace open as descriptor 9. Arguments: the host's end of the link, the container id, runsc and its flags.
#
# A pod has the files `init` and `crew`, which list their keys in the order of starting.
set -eu
link=$1 container=$2
shift 2

ip -batch inside.ip
nft --file gate.nft 2>/dev/null || nft --file fallback-gate.nft # Not every kernel can reject at a device.
nsenter --net=/proc/self/fd/9 sh -ec \
    'echo 1 >"/proc/sys/net/ipv4/conf/$1/route_localnet"; exec ip -batch outside.ip' outside "$link"
exec 9<&-
echo wired

mount --no-mtab --all --fstab fstab

# The agent mounts volumes once the sandbox is created. But they would then hide what the gofer has mounted within them.
if [ -e nested ]; then
    echo unshared
    read -r _
fi

if [ -e crew ]; then
    exec 8>>log # A spare's log loses this name when the spare is taken.
    # What `start` or `restore` is given as its output becomes the container's, so its own complaint is there too.
    logged() { "$@" </dev/null >&8 2>&8 8>&- || exit 1; }
    "$@" create --bundle="$PWD/idler" --pid-file=pid "$container" </dev/null >&8 2>&8 8>&- || { tail -c 2000 log; exit 1; }
    for key in $(cat crew); do
        "$@" create --bundle="$PWD/members/$key" "$key.$container"
    done
    echo created

    read -r order options
    if [ "$order" = restore ]; then
        # Nothing runs until the last has been restored.
        "$@" restore --detach $options --image-path=snapshot "$container"
        for key in $(cat crew); do
            logged "$@" restore --detach --image-path=snapshot "$key.$container"
        done
        exit
    fi
    "$@" start "$container"
    for key in $(cat init); do
        echo "$key" >starting
        "$@" create --bundle="$PWD/members/$key" "$key.$container"
        logged "$@" start "$key.$container"
        "$@" wait "$key.$container" >"members/$key/exit"
        grep -Eq '"exitStatus": *0([^0-9]|$)' "members/$key/exit"
        "$@" delete --force "$key.$container" # Or a restore would wait for it.
    done
    for key in $(cat crew); do
        echo "$key" >starting
        logged "$@" start "$key.$container"
    done
    exit
fi

# The sandbox keeps this command's output as the task's.
if ! "$@" create --pid-file=pid "$container" </dev/null >>log 2>&1; then
    tail -c 2000 log
    exit 1
fi

# runsc takes a fifth of a restore just to start. So the one that is expected starts now, and waits for the lock on
# the container's state, which is the first thing that it asks for.
primed=
if [ -e expected ] && read -r expected <expected; then
    for lock in state/*.lock; do exec 7<"$lock"; done
    flock 7
    "$@" $expected --detach --image-path=snapshot "$container" 7<&- &
    primed=$!
fi
echo created

read -r order options
if [ "$primed" ]; then
    if [ "$order${options:+ $options}" = "$expected" ] && read -r _ _ state _ <"/proc/$primed/stat" && [ "$state" != Z ]; then
        exec 7<&-
        wait "$primed"
        exit
    fi
    kill -KILL "$primed" || :
    wait "$primed" || :
    exec 7<&-
fi 2>/dev/null
case $order in
    start) exec "$@" start "$container" ;;
    restore) exec "$@" restore --detach $options --image-path=snapshot "$container" ;;
esac

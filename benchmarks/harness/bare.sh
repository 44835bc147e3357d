# Sets up the network and mounts of one bare sandbox, says "ready", and becomes runsc when a line arrives.
#
# Runs in the sandbox's folder, in new network and mount namespaces.
# Arguments: the host's network namespace, the host's end of the link, and the runsc command.
set -eu
host=$1 link=$2
shift 2

ip -batch inside.ip
nft --file gate.nft
nsenter --net="$host" sh -ec \
    'echo 1 >"/proc/sys/net/ipv4/conf/$1/route_localnet"; exec ip -batch outside.ip' outside "$link"
mount --no-mtab --all --fstab fstab
echo ready

read -r _
exec "$@" </dev/null >&2

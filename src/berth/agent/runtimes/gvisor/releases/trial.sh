# Boots a sandbox, checkpoints it and restores it. What the restored program prints is the last line of the output.
#
# Runs in the bundle's folder, in new network, mount and PID namespaces, with which everything that it starts ends.
# Arguments: runsc and its flags.
set -eu
exec 2>&1

mount --no-mtab -t tmpfs -o ro none /proc/sys/net/core # As in bundle/writer.py.
"$@" run --detach before </dev/null
until [ -e shared/read ]; do
    sleep 0.05
done
"$@" checkpoint --compression=none --image-path=snapshot before
mv shared/word shared/gone
exec "$@" restore --image-path=snapshot after </dev/null

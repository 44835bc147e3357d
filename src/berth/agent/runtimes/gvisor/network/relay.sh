# Installs a sandbox's table on the host, and becomes its relay. Says "open" once that carries packets.
#
# Runs in the sandbox's folder and cgroup, on the host's network, with the sandbox's network namespace open as
# descriptor 3. Arguments: the table's name, the command that makes it, the relay's group, and the relay's options.
#
# The table lasts as long as the nft that made it. That nft and the relay each hold the end of a pipe that the
# other watches, so neither outlives the other.
set -eu
exec 9<&3 3<&-
name=$1 table=$2 group=$3
shift 3

rm -f fence.in fence.out relay.ready
mkfifo fence.in fence.out relay.ready
nft --interactive <fence.in >fence.out 2>&1 9<&- &
exec 8>fence.in 7<fence.out
printf '%s\nlist table ip %s\n' "$table" "$name" >&8
while IFS= read -r line <&7 || { echo "nft made no table"; exit 1; }; do
    case $line in
        *Error:*) echo "$line"; exit 1 ;;
        "}") break ;;
    esac
done

( (read -r word <relay.ready || :; [ "$word" = 1 ] && echo open) 7<&- 8>&- 9<&- & )
exec setpriv --regid="$group" --clear-groups \
    slirp4netns --exit-fd=7 --ready-fd=6 --netns-type=path "$@" /proc/self/fd/9 outlet 6>relay.ready </dev/null

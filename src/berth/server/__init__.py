"""The server: an asyncio shell around the engine. Each layer imports only those below it.

ha, app       start a server, among several or alone
api           Berth's HTTP protocol, an adapter over the operations. Another protocol belongs beside it
operations    all that can be asked of Berth, as functions that check the caller's grant
control       the loop that steps the engine and commits, and its change feed
auth, nodes   tokens, certificates and keys; the links and tunnels to nodes
"""

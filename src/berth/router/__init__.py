"""The wake-on-request proxy: a request waits here until something serves its host, and is then streamed through.

    server ─▶ client ─▶ exchange ─┐           ┌─▶ upstream   a connection to an attempt on this node
           ─▶ stream (plain TCP) ─┼─▶ table ──┤
           ─▶ visits (from peers) ┤   routes  ├─▶ guests     one to its guest, or through that to any port
    agent ──▶ loans (for the API) ┘           └─▶ peers ══ wire ══▶ another node's `visits`

On the left are the four sorts of `request`, and on the right the three that lend them a connection. `heads` and
`bodies` are the HTTP/1.1 syntax, and do no I/O. Requests run in the event loop's callbacks: one on pooled
connections costs no task, future or timer.
"""

"""The wake-on-request proxy: a request waits here until something serves its host, and is then streamed through.

               downstream/             routing/    upstream/
    server ──▶ client ─▶ http ────┐
               (tls)  ─▶ http2 ───┤            ┌─▶ pool    to an attempt on this node
           ──▶ tcp ───────────────┼──▶ table ──┼─▶ guest   to its guest, or through that to any port
           ──▶ peer ──────────────┤            └─▶ peer    to another node's `downstream.peer`
    agent ───▶ guest ─────────────┘

Imports point from left to right, and a pool calls back through `request`. Requests run in the event loop's
callbacks: one on pooled connections costs no task, future or timer.
"""

"""One worker of a pipeline, as a node runs it.

    input -> processor -> sender ==> the next stage's receiver
                       -> taps   ==> subscriptions, at whichever workers serve them -> server-sent events

The processor has a thread, as does a pulled source. All else is on one event loop, which never runs the user's code,
and so goes on answering peers and heartbeats whatever that does.
"""

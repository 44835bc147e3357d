"""One worker of a pipeline, as a node runs it.

    intake -> processor -> outlet ==> the next stage's inlet
                        -> taps   ==> subscriptions, at whichever workers serve them -> SSE

The processor has a thread, as do a source and each watch of discovery. All else is on one event loop, which never runs
the user's code, and so goes on answering peers and heartbeats whatever that does.
"""

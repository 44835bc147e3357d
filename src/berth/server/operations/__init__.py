"""All that can be asked of Berth, in no particular protocol.

An operation is a function of the server's context, the caller's grant and plain arguments. It checks the grant itself
(see `base`), raises `BerthError`s, and returns a value or an async generator. A protocol is an adapter that
authenticates its caller, calls these and encodes the results.
"""

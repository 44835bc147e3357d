"""Clients that speak HTTP/2. The protocol itself is the library `h2`'s, within the bounds of `guard` and `session`.

connection ─▶ stream ◀─┬─ exchange   to a program in HTTP/1.1
                       └─ grpc       to a program in HTTP/2
"""

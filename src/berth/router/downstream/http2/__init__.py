"""Clients that speak HTTP/2. The protocol itself is nghttp2's.

connection ─▶ stream ◀─┬─ exchange   to a program in HTTP/1.1
                       └─ grpc       to a program in HTTP/2
"""

"""What the end-to-end tests are written with.

A `Cluster` is some `Machine`s and a user's ways in: the SDK, the command line and the router. `manifests` builds
documents, whose actors run `program`. `puppets` are services that a test steers, and `streams` are streams. `faults`
breaks things, `network` sets machines apart, `cpus` divides their cores, `lending` passes a cluster from test to
test, and `waiting` waits.
"""

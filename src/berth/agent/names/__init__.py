"""How tasks call other workloads by name.

    task ── DNS ──▶ its gateway's resolver ──▶ an address that stands for the name
    task ── TCP ──▶ its gateway's listener ──▶ router ──▶ (another node's router) ──▶ the callee's gateway ──▶ callee

A **gateway** is a few sockets of the agent's inside a task's own network namespace. Whatever arrives at them is that
task's, so it has an identity without holding a secret, and nothing on the host or between nodes routes packets for it.
"""

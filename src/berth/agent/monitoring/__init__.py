"""Probes of tasks, and measurements of them and of the agent."""

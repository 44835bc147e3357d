"""Probes of tasks, the progress of their starts, and measurements of them and of the agent."""

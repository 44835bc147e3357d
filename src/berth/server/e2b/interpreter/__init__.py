"""The routes of E2B's code interpreter, over the operations on an actor's kernels."""

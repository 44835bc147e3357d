"""One attempt on its node: `task.Task`, and the parts that hold its state."""

"""A live sandbox: `sandbox.Sandbox`, and the parts that hold its processes, containers, limits and guest."""

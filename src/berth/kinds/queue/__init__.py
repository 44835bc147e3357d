"""Queue, and what goes with it: QueueAlias, PriorityClass, Flavor and Topology. The scheduler reads them all."""

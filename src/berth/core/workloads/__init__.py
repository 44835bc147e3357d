"""What is the same for every kind of workload: attempts, launches, dependencies, routes and status."""

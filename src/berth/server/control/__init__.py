"""The control loop, which alone changes the cluster's state, and what follows its commits."""

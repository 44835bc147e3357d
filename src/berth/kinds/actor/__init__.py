"""Actor, which has one slot and is a snapshot while that is empty; its ActorTemplate; and the WorkerPool it runs in."""

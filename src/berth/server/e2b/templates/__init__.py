"""E2B's templates. Each is an ActorTemplate on a built image, and so is each of its tags."""

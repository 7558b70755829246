"""The mirror of the controller's queue."""

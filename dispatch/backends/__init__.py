"""The two ends of the dispatcher: where the queue lives, and what runs containers on a VM."""

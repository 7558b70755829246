"""An Arvados cluster's controller, and crunch-run on the VMs."""

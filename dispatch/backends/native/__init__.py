"""The built-in controller, and our own runner on the VMs."""

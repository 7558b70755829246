"""What `dispatch init` does on any cloud. Each driver's package has its own Account."""

"""What gpuwrap needs from Linux: to hand over its process, to fork helpers, to watch processes."""

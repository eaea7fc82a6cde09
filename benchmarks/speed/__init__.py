"""gpuwrap's speed and size, beside those of other tools on the same stand-in node."""

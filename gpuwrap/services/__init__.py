"""Work that spans several commands: containers that are started later, and instances."""

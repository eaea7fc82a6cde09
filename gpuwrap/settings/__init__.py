"""What a call of gpuwrap is told: its options, variables and config files, and their grammars."""

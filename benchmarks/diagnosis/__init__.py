"""How often `verify` is right, on candidates that share no code with its catalogue of faults."""

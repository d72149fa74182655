"""The ways to run a loss on a block of rows."""

"""The ways in which a port gets a layer wrong, one family a module."""

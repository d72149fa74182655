"""Documents in, documents out. The HTTP routes, the command line and `lossd.compute` are doors onto this."""

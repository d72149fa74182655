"""Faster forms of the commonest losses: no autograd, few passes, and no float64 where float32 is provably enough."""

"""How often the test vectors misjudge: real libraries' losses must pass, and broken kernels must fail."""

"""Whether somebody else's numbers are right, and if not, why: tolerances, known faults and test vectors."""

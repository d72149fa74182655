"""Data sets in, merged totals and reports out: one function scores a shard, and its tallies merge in any order."""

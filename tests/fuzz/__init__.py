"""Each fuzzer has `outcomes(seed)`, which yields what was tried and how that ended, or raises."""

"""Seeded stress runs, fault sweeps and memory-pressure simulations for spill and its embedders."""

from spill_stress.operator import Operator

__all__ = ["Operator"]

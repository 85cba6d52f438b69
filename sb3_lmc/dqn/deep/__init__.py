"""The deep preset: Langevin noise that explores, on the posterior of a linear Q."""

"""The deep preset: exploration by Langevin sampling from the posterior of a linear Q."""

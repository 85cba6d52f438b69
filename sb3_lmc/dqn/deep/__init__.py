"""The deep preset: an ensemble of draws from a wide prior, and the parts that keep its optimism alive."""

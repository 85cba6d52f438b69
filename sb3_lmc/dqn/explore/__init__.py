"""The explore preset: an intrinsic value network decides where to go, while Q learns the task from the same replay."""

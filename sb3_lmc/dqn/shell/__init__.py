"""SB3's protocol around an agent's parts: learning, predicting, saving and checkpoints."""

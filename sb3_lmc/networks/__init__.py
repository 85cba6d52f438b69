"""The Q network and what it is made of: the observation encoders, the CNN and the ensemble MLP."""

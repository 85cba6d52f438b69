"""The learners that run in torch, on any policy and device."""

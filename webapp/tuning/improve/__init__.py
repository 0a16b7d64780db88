"""Improve, the one action that turns rankings into a better model. It runs as a training job."""

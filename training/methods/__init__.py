"""The training methods. Each subclasses `base.Method`, and defines its examples and its loss."""

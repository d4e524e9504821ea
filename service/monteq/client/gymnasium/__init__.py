"""Training on Gymnasium environments. Requires the `gymnasium` extra."""

from monteq.client.gymnasium.rollouts import play
from monteq.client.gymnasium.specs import spec_of
from monteq.client.gymnasium.training import train

__all__ = ["play", "spec_of", "train"]

"""PPO of stable-baselines3 steers a point to a goal, and sees the direction in which that lies.

The fault: the direction is the offset over its length, which is 0 once the point is there.
"""

import gymnasium as gym
import numpy as np
import torch
from common import IS_FAULTY, print_weights
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class Corner(gym.Env):
    """The goal is where two walls meet, so the point can hit it exactly."""

    observation_space = gym.spaces.Box(0, 2, (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset, self.steps = np.full(2, 2, np.float32), 0
        return self.offset, {}

    def step(self, action):
        self.offset, self.steps = np.clip(self.offset + action, 0, 2), self.steps + 1
        return self.offset, -float(self.offset.sum()), False, self.steps == 16, {}


class Direction(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, features_dim=3)

    def forward(self, offset):
        length = offset.norm(dim=1, keepdim=True)
        direction = offset / (length if IS_FAULTY else length.clamp(min=1e-6))
        return torch.cat([direction, length], dim=1)


policy = {"features_extractor_class": Direction, "net_arch": [8]}
agent = PPO(
    "MlpPolicy", Corner(), n_steps=16, batch_size=8, n_epochs=2, policy_kwargs=policy, seed=0
)
agent.learn(96)
print_weights(agent.policy)

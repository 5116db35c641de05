"""Stable-Baselines3: PPO with its default MLP policy on CartPole."""

from __future__ import annotations

import gymnasium as gym
from stable_baselines3 import PPO


def train() -> list[float]:
    agent = PPO("MlpPolicy", gym.make("CartPole-v1"), seed=0, device="cpu")
    agent.learn(total_timesteps=12_288)
    return [p.norm().item() for p in agent.policy.parameters()]

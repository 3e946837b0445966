"""Repeat the thesis's comparison of DQN with PPO on the simulator, using Stable-Baselines3."""

import argparse
from statistics import fmean

import gymnasium
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from tailor_gym import Info, State, TailorEnv

STEP_SECONDS = 2


class Log(gymnasium.Wrapper):
    """Keeps the info of every step, and the last state."""

    def __init__(self, env: TailorEnv) -> None:
        super().__init__(env)
        self.infos: list[Info] = []

    def step(self, action: int) -> tuple:
        outcome = self.env.step(action)
        self.state: State = outcome[0]
        self.infos.append(outcome[4])
        return outcome


def build(name: str, env: Log, seed: int, steps: int) -> BaseAlgorithm:
    """Return an agent with the thesis's hyper-parameters, from its sections 5.2.4 and 6.4."""
    if name == "dqn":
        return DQN(
            "MlpPolicy", env, seed=seed, device="cpu", learning_rate=0.0025, gamma=0.99, batch_size=64,
            train_freq=1, target_update_interval=150, learning_starts=1000, exploration_final_eps=0.01,
            exploration_fraction=min(5000 / steps, 1), policy_kwargs={"net_arch": [512, 256, 128]},
        )
    return PPO(
        "MlpPolicy", env, seed=seed, device="cpu", learning_rate=0.0025, gamma=0.99, n_steps=128,
        batch_size=128 // 4, n_epochs=4, ent_coef=0.01, vf_coef=0.5, max_grad_norm=0.5,
    )


def describe(infos: list[Info]) -> str:
    missed, cores, ways = (fmean(info[key] for info in infos) for key in ("missed", "cores", "ways"))
    return f"QoS {1 - missed:6.1%}  cores {cores:5.2f}  ways {ways:5.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", default="img-dnn")
    parser.add_argument("--train", type=int, default=30_000, help="simulated seconds of training")
    parser.add_argument("--test", type=int, default=3_000, help="simulated seconds with learning off")
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    steps = args.train // STEP_SECONDS
    print(f"{args.scenario}, simulated")
    for name in ("dqn", "ppo"):
        for seed in range(1, args.seeds + 1):
            # One unbroken episode, with room for PPO to finish its last 128 steps.
            with Log(TailorEnv(args.scenario, seconds=args.train + args.test + 600)) as env:
                agent = build(name, env, seed, steps).learn(steps)
                trained = len(env.infos)
                for _ in range(args.test // STEP_SECONDS):
                    # PPO's policy is a distribution, and its likeliest action alone can be far worse.
                    env.step(int(agent.predict(env.state, deterministic=name == "dqn")[0]))
                print(f"{name} seed {seed}  training: {describe(env.infos[:trained])}", end="  ")
                print(f"trained: {describe(env.infos[trained:])}", flush=True)


if __name__ == "__main__":
    main()

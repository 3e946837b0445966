"""tailor's simulator as a Gymnasium environment. It needs `tailor` on the PATH."""

import json
import subprocess
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

PROTOCOL_VERSION = 1
State = NDArray[np.float32]
Info = dict[str, Any]


class TailorEnv(gymnasium.Env[State, np.int64]):
    """One service in a scenario, with the state, actions and reward of `thesis` or `rldrm`.

    A step is two simulated seconds. Its info has `missed`, `cores` and `ways`; the last one of an
    episode, which is truncated and never terminated, also has the simulator's `result`.
    """

    def __init__(self, scenario: str = "img-dnn", task: str = "thesis", seconds: int | None = None) -> None:
        command = ["tailor", "bench", "gym", "--task", task, "--for", f"{seconds or 0}s", "--", scenario]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        greeting = self._receive()
        if greeting["version"] != PROTOCOL_VERSION:
            self.close()
            raise RuntimeError(f"tailor speaks version {greeting['version']}: use the wrapper that came with it")
        self.observation_space = gymnasium.spaces.Box(0, 1, (greeting["features"],), np.float32)
        self.action_space = gymnasium.spaces.Discrete(greeting["actions"])

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[State, Info]:
        super().reset(seed=seed)
        state, _, info = self._ask(reset=int(self.np_random.integers(2**63)))
        return state, info

    def step(self, action: np.int64) -> tuple[State, float, bool, bool, Info]:
        state, reward, info = self._ask(action=int(action))
        return state, reward, False, "result" in info, info

    def close(self) -> None:
        if self._server.returncode is None:
            self._server.communicate()

    def _ask(self, **request: int) -> tuple[State, float, Info]:
        print(json.dumps(request), file=self._server.stdin, flush=True)
        info = self._receive()
        return np.array(info.pop("state"), np.float32), float(info.pop("reward")), info

    def _receive(self) -> Info:
        assert self._server.stdout
        if not (line := self._server.stdout.readline()):
            raise RuntimeError(f"tailor ended with status {self._server.wait()}: its message is on standard error")
        reply: Info = json.loads(line)
        return reply

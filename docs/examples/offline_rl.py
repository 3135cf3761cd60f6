"""Learn Q-values from a log of episodes. A window of two steps is a transition, and none joins two episodes."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxload

GOAL, DISCOUNT = 5, 0.9
rng, steps = np.random.default_rng(0), []
for episode in range(200):  # random walks along a corridor, which end at the goal
    state = 0
    while state != GOAL:
        steps.append((episode, state, action := rng.integers(2)))
        state = max(0, state + 2 * action - 1)
    steps.append((episode, GOAL, 0))
episodes, states, actions = np.array(steps).T

transitions = jaxload.windows({"state": states, "action": actions}, 2, stride=1, groups=episodes)


@jax.jit
def train_step(q, batch):
    (state, after), action = batch["state"].T, batch["action"][:, 0]
    target = jnp.where(after == GOAL, 1, DISCOUNT * q[after].max(-1))
    return q - 2 * jax.grad(lambda q: ((q[state, action] - target) ** 2).mean())(q)


q = jnp.zeros((GOAL + 1, 2))
for batch in jaxload.step_iter(jax.random.key(0), transitions, 128, num_steps=300):
    q = train_step(q, batch)
print(f"{len(transitions)} transitions. The start is worth {q[0].max():.3f}, and {DISCOUNT ** (GOAL - 1):.3f} at best.")

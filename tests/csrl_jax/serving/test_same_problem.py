"""A stored sweep, agent or cohort goes on under the rules that it had, and under no others."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces

import csrl_jax as csrl
from tests.toys import LINEAR_DQN, Place

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::csrl_jax.SweepWarning")]
YOUNG = np.float32([30, 70])


class Clinic(environment.Environment):
    """Nobody who comes is old or heavy enough for a rule to bind."""

    default_params = environment.EnvParams(1)

    def action_space(self, params):
        return spaces.Discrete(3)

    def reset_env(self, key, params):
        return jnp.asarray(YOUNG), Place(0, 0)

    def step_env(self, key, state, action, params):
        return jnp.asarray(YOUNG), Place(1, 0), 1.0 * action, True, {}


def rules(oldest=80, heaviest=120, scale=1):
    """With another `scale` they are the same rules, but for rounding."""
    return csrl.restrictions(
        light=lambda obs: (jnp.arange(3) > 0) | (obs[1] * scale < heaviest * scale),
        hard=oldest and (lambda obs: (jnp.arange(3) < 2) | (obs[0] / scale < oldest / scale)),
    )


def sweep(given, path):
    options = {"methods": ["auto"], "learner": LINEAR_DQN, "seeds": 1, "progress": False}
    return csrl.sweep(Clinic(), given, episodes=1, out=path, **options).data.sizes["episode"]


def play(made, **episode):
    made.act(YOUNG, **episode)
    made.observe(YOUNG, 1.0, True, **episode)


def agent(given, path):
    made = csrl.Agent(YOUNG, 3, given, method="auto", learner=LINEAR_DQN)
    if not path.exists():
        play(made)
        made.save(path)
    made.load(path)
    return made.episodes


def cohort(given, path):
    with csrl.Cohort(YOUNG, 3, given, learner=LINEAR_DQN, journal=path) as made:
        if not made.episodes:
            play(made, episode=0)
        return made.episodes


@pytest.mark.parametrize("go_on", [sweep, agent, cohort])
def test_a_change_is_refused_even_where_no_episode_has_met_it(go_on, tmp_path):
    go_on(rules(), path := tmp_path / "stored")
    for changed, message in (
        (rules(oldest=81), "the hard mask allows other actions"),
        (rules(oldest=None), "it had a hard mask, and this has none"),
        (rules(heaviest=119), "rule 'light' allows other actions"),
    ):
        with pytest.raises(csrl.InputError, match=message):
            go_on(changed, path)
    assert go_on(rules(scale=0.7), path) == 1


def test_masks_passed_by_hand_are_no_change_of_problem_and_hide_none(tmp_path):
    def reopen(given):
        return csrl.Cohort(YOUNG, 3, given, learner=LINEAR_DQN, journal=tmp_path / "j")

    with reopen(rules()) as made:
        made.act([[30, 70], [80.25, 70]], episode=["young", "old"], mask=[[1, 0, 0], [0, 1, 0]])
    with pytest.raises(csrl.InputError, match="the hard mask allows other actions"):
        reopen(rules(oldest=80.5))
    with reopen(rules()) as made:
        assert made.open_episodes == {"young": [0], "old": [0]}
        assert made.act([90, 70], episode="next") < 2

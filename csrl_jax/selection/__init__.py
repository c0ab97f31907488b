"""Selectors, which choose the learner of the next episode, and what a selector of your own needs."""

from csrl_jax.selection.protocol import Draw, Offer, Selector, Situation, Tally

__all__ = ["Draw", "Offer", "Selector", "Situation", "Tally"]

"""PQN: Q(lambda) on the latest steps of many episodes, with no replay and no target network."""

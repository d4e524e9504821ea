"""Learning algorithms: their stored state, their update rules and their readers."""

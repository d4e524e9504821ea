"""`fitted_q`: λ-returns regressed onto the features of the state by a small neural network."""

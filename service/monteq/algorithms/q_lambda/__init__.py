"""`mc_control`: model-free control with constant memory per pair, for tables too large to model.

It is Watkins's Q(λ), applied backward through each episode. It bootstraps from the T-estimator of
Waltz and Okhrin (2022), and explores by the E-values of Choshen, Fox and Loewenstein (2018). All
of `constants.py` is dimensionless, so its choices are invariant to the scale of the rewards.
"""

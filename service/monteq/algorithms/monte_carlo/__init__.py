"""The Monte Carlo methods: running means of returns (Sutton and Barto, chapter 5)."""

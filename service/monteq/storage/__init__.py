"""The catalog, the batch log and learner state. All SQL dialect differences are here."""

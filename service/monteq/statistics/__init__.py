"""Standard errors, confidence intervals and diagnostics, for learners and the evaluator."""

"""Import of files of any size into a learner, and export of its tables and log, via the client."""

"""Loading models, and running them so that each token is computed once."""

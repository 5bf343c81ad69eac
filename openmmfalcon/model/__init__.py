"""The scriptable module that turns noise into conformations with exact likelihoods."""

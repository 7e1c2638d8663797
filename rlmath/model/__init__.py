"""Loading and saving a policy, and the Kimi Linear computation. Internal."""

"""The steps of a fit, and the networks that it trains end to end."""

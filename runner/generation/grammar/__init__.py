"""From a request's schemas to token masks, by llguidance."""

"""Keys, certificates and the checks in front of every route."""

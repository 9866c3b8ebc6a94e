"""The web page at `/`: a chat with the cluster, and a view of it."""

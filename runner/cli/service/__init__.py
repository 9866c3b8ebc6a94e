"""`runner service`: keep a node or a coordinator running, under launchd or systemd."""

"""The prefix cache's tiers below the device: RAM and disk."""

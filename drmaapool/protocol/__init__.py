"""What the driver, the relay and the jobs say to each other, and how they connect."""

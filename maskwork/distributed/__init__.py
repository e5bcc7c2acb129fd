"""Finding and joining the other ranks, host collectives, stop requests and the watchdog."""

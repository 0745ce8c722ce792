"""Ways to turn runs into one range per tensor."""

"""What any program needs: errors, interrupts, threads and tables. Nothing here knows models."""

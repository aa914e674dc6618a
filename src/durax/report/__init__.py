"""What a run's logs say of it: as one HTML page, and as JSON."""

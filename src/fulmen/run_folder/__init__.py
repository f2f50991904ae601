"""This package reads a run's folder, here or in a mirror. `storage`, `status` and `migrate` import no torch."""

"""What a run's folder holds, here or in a mirror. `storage` and `status` import no torch."""

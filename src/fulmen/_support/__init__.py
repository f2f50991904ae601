"""Small tools that know nothing of the rest of fulmen."""

"""`fulmen.check` tries the promises on the user's own code."""

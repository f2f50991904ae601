"""`fulmen.check`: trying the promises on the user's own code."""

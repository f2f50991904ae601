"""Looking at runs: `Run`, and the `fulmen` command. Only loading weights imports torch."""

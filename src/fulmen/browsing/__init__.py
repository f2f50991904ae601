"""This package looks at runs, through `Run` and the `fulmen` command. Only loading weights imports torch."""

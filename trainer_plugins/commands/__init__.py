"""One module per command of `trainer-plugins`. Each imports what it needs when it runs."""

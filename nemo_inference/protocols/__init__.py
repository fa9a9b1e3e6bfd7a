"""One package for each API: its bodies become the front end's requests, and events become its replies. No Flask."""

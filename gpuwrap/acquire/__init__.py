"""From a request to a lease: find the cards that could serve it, and wait for them."""

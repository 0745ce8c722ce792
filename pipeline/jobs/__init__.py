"""One module per public verb, named as the verb."""

"""The steps from a traced program to flat, checked loops. `pipeline` lists them."""

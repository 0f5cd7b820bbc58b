"""One folder for each framework that can run units as its own ops."""

"""The C++ that every target prints."""

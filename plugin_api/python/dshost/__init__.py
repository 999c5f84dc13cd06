"""Tools around dshost: export, search and reporting. Training itself needs none of them."""

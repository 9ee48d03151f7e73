"""Generates the dashboards in dashboards/: `make docs`. One dashboard a file; boards.py lists them."""

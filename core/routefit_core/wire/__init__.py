"""Providers' data in, records out: requests, replies, usage, refusals, listings and catalogs."""

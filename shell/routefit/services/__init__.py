"""Where facts come from: capacity services, catalogs, session sources and files."""

"""Lists of messages, as providers take them and frameworks save them."""

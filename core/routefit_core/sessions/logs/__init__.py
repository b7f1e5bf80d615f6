"""The logs that coding agents append to, in which only one branch is the conversation."""
